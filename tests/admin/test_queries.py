"""Lists cost the same however many rows they show, and leave large columns in the database."""

import re

import pytest
from django.db import connections
from django.db.models import Q
from django.test.utils import CaptureQueriesContext

from durable_agent import api
from durable_agent.admin.base import ReadOnlyAdmin
from durable_agent.models import Activity, Channel, Run
from tests.admin.pages import MODELS, app_index, list_url, url
from tests.conftest import on_sqlite
from tests.site.tasks import main_job
from tests.support.world import pending, started

# Aliased and wrapped columns, such as the first characters of one, do not match. A route is small.
LARGE_COLUMN = re.compile(r"""(?:SELECT|,) \W\w+\W\.\W((?!route_)\w+_json|envelope)\W""")


@pytest.fixture(autouse=True)
def _one_page(monkeypatch):
    """A list with a second page also counts its rows, in one more query."""
    monkeypatch.setattr(ReadOnlyAdmin, "list_per_page", 100)


def queries_of(user, address, alias):
    with CaptureQueriesContext(connections[alias]) as captured:
        assert user.open(address).status == 200
    return [query["sql"] for query in captured]


def test_lists_do_not_grow_or_load_large_columns(database, root, in_doubt):
    def add_rows():
        in_doubt()
        started(main_job())

    api.pause("another channel")
    add_rows()
    few = {model: len(queries_of(root, list_url(model), database)) for model in MODELS}
    for _ in range(3):
        add_rows()

    for model in MODELS:
        queries = queries_of(root, list_url(model), database)
        assert len(queries) == few[model], model
        assert LARGE_COLUMN.findall(" ".join(queries)) == [], model
    page = queries_of(root, url(Run.objects.first()), database)
    assert "plan_json" in LARGE_COLUMN.findall(" ".join(page))


@on_sqlite
def test_no_page_makes_more_queries_for_more_rows(database, root, in_doubt, configure):
    configure(VISIBLE=lambda user: Q(labels__tenant="a"))
    operation = in_doubt(labels={"tenant": "a"})
    run = started(main_job(), labels={"tenant": "a"})
    rows = [run, operation, pending(run), run.steps.first(), run.receipts.first()]
    pages = [app_index(), *map(list_url, [*MODELS, Activity, Channel]), *map(url, rows)]
    api.cancel(started(main_job(), labels={"tenant": "a"}), user=root.user)
    few = [len(queries_of(root, address, database)) for address in pages]

    for _ in range(3):
        in_doubt(labels={"tenant": "a"})
        started(main_job(), labels={"tenant": "a"})
        api.cancel(started(main_job(), labels={"tenant": "a"}), user=root.user)

    assert [len(queries_of(root, address, database)) for address in pages] == few


def test_no_query_joins_our_tables_to_the_users(database, root):
    run = started(main_job(), by=root.user)

    for address in [*map(list_url, MODELS), url(run), url(pending(run))]:
        for query in queries_of(root, address, database):
            assert not ("auth_user" in query and "durable_agent_" in query), query
