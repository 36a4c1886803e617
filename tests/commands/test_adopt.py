"""`adopt`, on a copy and after a restore."""

import pytest

import durable_agent
from durable_agent import Refused, SendTask
from durable_agent.management import filters
from durable_agent.models import Run
from tests.conftest import on_sqlite
from tests.support.provider import provider
from tests.support.world import drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture
def paying(task):
    def pay():
        provider.call("pay")

    return task(SendTask, pay, review=None).s()


def test_it_takes_the_chosen_runs_of_untrusted_keys(manage, paying, settings, monkeypatch):
    monkeypatch.setattr(filters, "BATCH", 2)
    started(paying)
    provider.before("pay", Refused())
    started(paying, labels={"team": "cards"})
    for team in ["cards"] * 4 + ["loans"]:
        durable_agent.start(paying, labels={"team": team})
    settings.SECRET_KEY = "another site"
    drain()
    durable_agent.start(paying, labels={"team": "cards"})

    assert "Would adopt 6 runs" in manage("adopt", "--dry-run").out
    assert "add --yes" in manage("adopt", "--label", "team=cards").err
    capped = manage("adopt", "--label", "team=cards", "--yes", "--limit", 3)
    assert ("Adopted 3 runs" in capped.out, "left out 2 more" in capped.out) == (True, True)
    assert "Adopted 2 runs" in manage("adopt", "--label", "team=cards", "--yes").out
    drain()

    assert provider.count("pay") == 6
    assert Run.objects.get(reason="untrusted_key").labels == {"team": "loans"}
    assert manage("adopt", "--label", "team=cards", "--json").json["adopted"] == 0


@on_sqlite
def test_after_a_restore_the_next_call_is_presumed_and_show_says_why(manage, paying, configure):
    configure(BULK_LIMIT=1)  # A restore is never capped.
    started(paying)
    run = durable_agent.start(paying, labels={"team": "cards"})
    durable_agent.start(paying)

    narrow = manage("adopt", "--restored", "--label", "team=cards", "--dry-run")
    assert "The filters left out 1 run, which may repeat a call" in narrow.words
    assert manage("adopt", "--restored", "--json").json["adopted"] == 2
    drain()

    assert (fresh(run).reason, provider.count("pay")) == ("unknown_outcome", 1)
    assert "Presumed: the database was restored" in manage("show", run.id).words


@on_sqlite
def test_a_run_that_has_caught_up_makes_its_next_call(manage, paying):
    checked = durable_agent.start(paying, labels={"team": "cards"})
    unchecked = durable_agent.start(paying)
    manage("adopt", "--restored")
    chosen = ("adopt", "--caught-up", "--label", "team=cards")

    assert "Give it alone" in manage(*chosen, "--restored").err
    assert "add --yes" in manage(*chosen).err
    assert "Would mark 1 restored run" in manage(*chosen, "--dry-run").out
    assert manage(*chosen, "--yes", "--json").json["caught_up"] == 1
    drain()

    assert (fresh(checked).state, fresh(unchecked).reason) == ("completed", "unknown_outcome")
    assert provider.count("pay") == 1


@on_sqlite
def test_a_restore_takes_untrusted_runs_only_when_asked(manage, paying, settings):
    run = durable_agent.start(paying)
    settings.SECRET_KEY = "staging"
    own = durable_agent.start(paying)

    refused = manage("adopt", "--restored")
    assert (refused.code, "add --untrusted" in refused.err) == (2, True)
    assert (fresh(run).signing_key_id, fresh(own).restored_at) == (run.signing_key_id, None)

    taken = manage("adopt", "--restored", "--untrusted", "--yes")
    assert "2 runs, 1 from untrusted keys" in taken.words
    drain()
    assert (fresh(run).reason, provider.count("pay")) == ("unknown_outcome", 0)
