"""A canvas of durable tasks ends as the same canvas of plain tasks does, however it is started."""

import pytest
from celery.exceptions import ChordError

from durable_agent import start
from durable_agent.models import Run
from tests.canvas import shapes
from tests.canvas.rows import CALLING, CANVAS, RUNNING, works
from tests.workers.canvas_tasks import delegate
from tests.workers.harness.stacks import ON_THE_MODULE_SITE
from tests.workers.harness.waiting import PATIENCE, eventually

pytestmark = [
    pytest.mark.slow,
    *ON_THE_MODULE_SITE,
    pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header"),
]

FAILED = "failed"


@pytest.fixture(scope="module")
def deployed(request, module_site):
    backend = getattr(request, "param", "redis")
    module_site.configure(result_backend=module_site.broker.url if backend == "redis" else backend)
    worker = module_site.worker(LEASE_SECONDS=60).ready()
    yield module_site
    worker.kill()


@pytest.fixture
def site(deployed, provider, settings, transactional_db):
    settings.PROVIDER_PORT = provider.server_port  # For what runs eagerly.
    yield deployed
    deployed.app.conf.task_always_eager = False
    eventually(all_is_reported, "every report")


def all_is_reported():
    return not Run.objects.exclude(finished_at__isnull=False, due_at=None).exists()


def delayed(canvas):
    try:
        return canvas.delay().get(timeout=PATIENCE, interval=0.01)
    except (KeyError, ChordError) as error:
        if "broken" not in str(error):
            raise
        return FAILED


def started(canvas):
    ended = Run.objects.filter(pk=start(canvas).pk).exclude(finished_at=None)
    run = eventually(ended.first, "the run's end")
    return run.result if run.state == "completed" else run.state


def each_way(site, build):
    """The result in plain Celery, and then each time with durable tasks in it."""
    yield delayed(build(shapes.plain()))
    for kit in [shapes.durable(), *shapes.mixtures()]:
        yield delayed(build(kit))
    for kit in [shapes.durable(), shapes.mixtures()[0]]:
        yield started(build(kit))
    eventually(all_is_reported, "every report")
    site.app.conf.task_always_eager = True
    yield delayed(build(shapes.durable()))


def with_what_was_told(site, results):
    """Each result, and what its callbacks and errbacks had been told when the worker was idle."""

    def is_idle():
        """The pool has one process, which takes messages in order. What each starts queues up."""
        return all(all_is_reported() and delayed(shapes.plain().s()) for _ in range(3))

    for result in results:
        eventually(is_idle, "an idle worker")
        provider = site.provider
        yield result, {name: sorted(provider.values(name), key=str) for name in provider.counts()}
        provider.reset()


def the_same(outcomes):
    celerys, *ours = outcomes
    assert ours == [celerys] * len(ours)
    return celerys


@works(CANVAS, "s", "si", "signature", "clone", "chain", "group", "chord", "Nesting")
@works(CANVAS, "Empty groups", "Groups of one", "Generators", "map", "starmap", "chunks")
@works(CALLING, "args", "kwargs", "chain", "chord", "group_id", "group_index")
@works(RUNNING, "task_always_eager")
@pytest.mark.parametrize("name", shapes.SHAPES)
def test_a_shape_gives_the_same_result(site, name):
    assert the_same(each_way(site, shapes.SHAPES[name])) != FAILED


@pytest.mark.parametrize("seed", range(5))
def test_a_random_nest_gives_the_same_result(site, seed):
    assert the_same(each_way(site, shapes.at_random(seed))) != FAILED


@works(CANVAS, "link")
@works(CALLING, "link")
@pytest.mark.parametrize("name", shapes.CALLBACKS)
def test_callbacks_are_told_the_same(site, name):
    result, told = the_same(with_what_was_told(site, each_way(site, shapes.CALLBACKS[name])))

    assert result != FAILED
    assert list(told) == (["heard"] if name.startswith("link") else [])


@works(CANVAS, "link_error", "on_error")
@works(CALLING, "link_error")
@pytest.mark.parametrize("name", shapes.FAILURES)
def test_a_failure_reaches_the_result_and_the_errbacks_as_often(site, name):
    result, _ = the_same(with_what_was_told(site, each_way(site, shapes.FAILURES[name])))

    assert result == FAILED


@works(CANVAS, "Replacing a task outside a run")
@pytest.mark.usefixtures("site")
def test_a_plain_task_may_be_replaced_by_a_durable_one():
    canvas = delegate.s(1) | shapes.durable().s(2)

    assert delayed(canvas) == [[[[1], {}], 2], {}]
    assert Run.objects.get().steps.count() == 2


@pytest.mark.parametrize("deployed", ["django-db"], indirect=True)
@pytest.mark.parametrize(
    ("build", "fails"),
    [
        (shapes.SHAPES["chord"], False),
        (shapes.SHAPES["group at the end"], False),
        (shapes.FAILURES["header"], True),
        (shapes.at_random(0), False),
    ],
)
def test_with_results_in_the_database_they_are_the_same_too(site, build, fails):
    result, _ = the_same(with_what_was_told(site, each_way(site, build)))

    assert (result == FAILED) == fails
