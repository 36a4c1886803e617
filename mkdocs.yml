# `make docs` builds the site in build/site. It loads nothing from any other host.
site_name: django-durable-agent
site_description: Celery pipelines that survive crashes, never send twice, and wait for a person.
site_dir: build/site
use_directory_urls: false # So that the pages can also be read straight from the disk.
exclude_docs: |
  docstrings.py
  hooks.py
  __pycache__/
hooks:
  - docs/hooks.py
  - docs/docstrings.py
watch:
  - CHANGELOG.md
  - durable_agent

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
extra_css:
  - site.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.tasklist
  - toc:
      permalink: true
      # The anchors that GitHub makes, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search:
      # Dots and brackets split words too, so that "approve" finds `durable.approve(run)`.
      separator: '[\s\-,:;!=\[\]()"`/]+|\.(?!\d)|&[lg]t;'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            heading_level: 3
            line_length: 80
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to:
      - Tasks and workflows:
          - how-to/install.md
          - how-to/migrating.md
          - how-to/tasks.md
          - how-to/base-class.md
          - how-to/workflows.md
          - how-to/runs.md
          - how-to/concurrency.md
          - how-to/changes.md
          - how-to/testing.md
      - Models and agents:
          - how-to/model-calls.md
          - how-to/budgets.md
          - how-to/agents.md
          - how-to/langchain.md
          - how-to/pydantic-ai.md
          - how-to/openai-agents.md
          - how-to/chat.md
          - how-to/watching.md
      - Approvals:
          - how-to/approvals.md
          - how-to/reviewing.md
          - how-to/notifying.md
          - how-to/slack.md
      - Sending:
          - how-to/email.md
          - how-to/http.md
          - how-to/contracts.md
          - how-to/recovery.md
          - how-to/receipts.md
      - Production:
          - how-to/production.md
          - how-to/deploying.md
          - how-to/admin.md
          - how-to/monitoring.md
          - how-to/tenants.md
          - how-to/retention.md
          - how-to/upgrading.md
          - how-to/troubleshooting.md
  - Reference:
      - reference/api.md
      - reference/models.md
      - reference/settings.md
      - reference/commands.md
      - reference/permissions.md
      - reference/celery.md
      - reference/values.md
      - reference/formats.md
      - reference/glossary.md
  - Explanation:
      - explanation/promises.md
      - explanation/design.md
      - explanation/outages.md
      - explanation/example.md
      - explanation/comparison.md
      - explanation/figures.md
      - explanation/chaos.md
  - Development:
      - development.md
      - provider-tests.md
      - changelog.md
