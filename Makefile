PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
LOWEST_PYTHON ?= python3.11
VENV := .venv
BIN := $(VENV)/bin
NPM_PACKAGES := .npm/node_modules/@ag-ui/client
PSYCOPG2 := $(VENV)/psycopg2-binary/psycopg2
CELERY_TYPES := $(VENV)/celery-types/celery-stubs
MODEL_VENV ?= $(VENV)/model
BENCH_VENV ?= $(VENV)/bench
LOWEST_VERSIONS := $(VENV)/lowest.txt
USERS_EXTRAS := anthropic anymail demo http langchain openai-agents opentelemetry prometheus \
	pydantic-ai slack
# Without npm, the tests that need the Stripe mock or AG-UI's client are skipped.
FOR_TESTS := $(VENV)/.dev $(PSYCOPG2) $(if $(shell command -v npm),$(NPM_PACKAGES))

# Or each pytest that a test starts would rewrite the assertions of every installed plugin again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo soak chaos outage real-model bench test test-slow test-newest test-lowest \
	test-providers lint docs
.DEFAULT_GOAL := test
.DELETE_ON_ERROR:

demo: $(VENV)/.demo
	@exec $(BIN)/python -m project.demo $(if $(TICKETS),"$(TICKETS)") $(ARGS)

soak: $(VENV)/.demo
	@exec $(BIN)/python -m benchmarks.soak $(if $(TICKETS),"$(TICKETS)") $(ARGS)

chaos: $(VENV)/.dev
	@exec $(BIN)/python -m benchmarks.chaos $(ARGS)

outage: $(VENV)/.dev
	@exec $(BIN)/python -m benchmarks.outage $(ARGS)

real-model: $(VENV)/.demo $(MODEL_VENV)/.installed
	@exec $(BIN)/python -m benchmarks.real_model $(if $(TICKETS),"$(TICKETS)") \
		--environment "$(MODEL_VENV)" $(ARGS)

bench: $(BENCH_VENV)/.installed
	@exec $(BENCH_VENV)/bin/python -u -m benchmarks.peers $(ARGS)

# Three processes keep two cores busy. For another number: make test ARGS="-n 8"
test: $(FOR_TESTS)
	$(BIN)/python -m pytest -m "not slow" -n 3 --dist loadfile $(ARGS)

# The kill tests among these mostly wait for leases, so there are more processes.
test-slow: $(FOR_TESTS)
	$(BIN)/python -m pytest -m slow -n 5 --dist loadfile $(ARGS)

# Both kinds of tests in an environment of their own. On this Python, pip takes the newest Django.
test-newest:
	$(MAKE) --keep-going test test-slow PYTHON=$(NEWEST_PYTHON) VENV=$(VENV)/newest

test-lowest: $(LOWEST_VERSIONS)
	$(MAKE) --keep-going test test-slow PYTHON=$(LOWEST_PYTHON) VENV=$(VENV)/lowest \
		PIP_OPTIONS="--constraint $<"

# These reach real services, and each is skipped unless its keys are set. A long traceback would
# print the arguments of each call, keys included.
test-providers: $(VENV)/.dev
	$(BIN)/python -m pytest --ds=provider_tests.settings --tb=short provider_tests $(ARGS)

lint: $(VENV)/.dev $(CELERY_TYPES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/check_types.py $(dir $(CELERY_TYPES))

# To read and search the site as you edit it: .venv/bin/mkdocs serve
docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Python compiles a module when it is first imported, and most of these never are.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile $(PIP_OPTIONS) \
		--editable ".[$*]"
	touch $@

# The lowest versions of our own dependencies that can be installed together, which pip cannot find.
$(LOWEST_VERSIONS): pyproject.toml | $(VENV)/.dev
	$(BIN)/uv pip compile --quiet --resolution lowest-direct $(USERS_EXTRAS:%=--extra %) \
		--no-header --annotation-style line $< | grep -F $< > $@

$(MODEL_VENV)/.installed: | $(BIN)/python
	$(PYTHON) -m venv $(MODEL_VENV)
	$(MODEL_VENV)/bin/python -m pip install --quiet --disable-pip-version-check \
		torch==2.13.0 "transformers[serving]==5.27.1"
	touch $@

$(BENCH_VENV)/.installed: pyproject.toml benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m pip install --quiet --disable-pip-version-check \
		--editable . --requirement benchmarks/peers/requirements.txt
	touch $@

# In a folder of its own, which only the workers of one test put on their path.
$(PSYCOPG2): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --target $(@D) psycopg2-binary

# In a folder of its own too, since users' code is checked both with and without it.
$(CELERY_TYPES): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $(@D) \
		celery-types

$(NPM_PACKAGES):
	npm install --prefix .npm --no-save --ignore-scripts --no-audit --no-fund --loglevel error \
		stripe-stateful-mock@0.0.16 @ag-ui/client@1.0.5
