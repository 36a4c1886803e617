"""`list`, `show` and `status`."""

from datetime import UTC, datetime

import pytest

import durable_agent
from durable_agent.models import Operation, Run
from tests.commands.tasks import fetch, fetch_order, parrot
from tests.conftest import on_sqlite
from tests.site.tasks import deliver, main_job
from tests.support.world import pending, started


def test_each_filter_chooses_its_runs(database, manage):
    started(main_job(), key="job", labels={"team": "cards", "wave": 2, "vip": True})
    started(fetch.s(1), key="inbox", labels={"team": "loans", "wave": "2", "contains": "x"})
    started(fetch_order.s({"order_id": 1, "coupon": None}), key="shop")
    started(parrot.s({"task": "draft", "id": "x"}), key="old")
    Run.objects.filter(key="old").update(created_at=datetime(2020, 1, 31, 18, tzinfo=UTC))
    expected = {
        "": "old shop inbox job",
        "--state waiting": "job",
        "--reason approval": "job",
        "--task draft": "job",
        "--task deliver": "job",
        "--task liver": "",
        "--task fetch": "shop inbox",
        "--task shop.tasks.fetch": "shop",
        "--first-task gather": "job",
        "--first-task deliver": "",
        "--first-task tasks.fetch": "shop inbox",
        "--channel mail": "job",
        "--label wave=2": "inbox job",
        "--label wave=2 --label team=loans": "inbox",
        "--label vip=true": "job",
        "--label contains=x": "inbox",
        "--since 2h": "shop inbox job",
        "--since 2020-01-31 --until 2020-01-31": "old",
        "--until 2020-01-31T17:59Z": "",
    }
    found = {
        options: " ".join(r["key"] for r in manage("list", *options.split(), "--json").json["runs"])
        for options in expected
    }
    assert found == expected


def test_an_operations_time_is_its_last_attempt_or_else_its_opening(database, manage):
    started(main_job())  # Its draft was attempted, and its send waits for review.
    Operation.objects.update(created_at=datetime(2020, 1, 31, 18, tzinfo=UTC))

    def kinds(*options):
        return [
            one["kind"]
            for one in manage("list", "operations", *options, "--json").json["operations"]
        ]

    assert kinds("--since=1h") == ["paid"]
    assert kinds("--since=2020-01-31", "--until=2020-01-31") == ["send"]
    assert kinds("--since=2020-02-01", "--until=1h") == []


@on_sqlite
@pytest.mark.parametrize(
    "option",
    ["--since=yesterday", "--until=99999999999d", "--label=team", "--label=-1=a", "--limit=0"],
)
def test_a_bad_filter_says_what_to_write(database, manage, option):
    assert " is not a " in manage("list", option).err


@on_sqlite
def test_a_list_says_when_it_was_cut(database, manage):
    runs = [started(parrot.s()) for _ in range(3)]
    ran = manage("list", "--limit", 2)
    assert [str(run.id) in ran.out for run in runs] == [False, True, True]
    assert "the newest 2 of 3" in ran.out
    assert manage("list", "--limit", 2, "--json").json["truncated"]
    assert not manage("list", "--limit", 3, "--json").json["truncated"]


@on_sqlite
def test_show_has_all_that_approving_needs(database, manage, task):
    def send(order_id: int):
        return order_id

    previewed = task(durable_agent.SendTask, send, preview=lambda order_id: {"to": "Ada"})
    approval = pending(started(previewed.s(7), key="order:7"))
    ran = manage("show", "order:7")
    assert f"Approval {approval.pk}: send order_id 7 preview.to Ada" in ran.words
    assert f"approve {approval.pk} --user USER --digest {approval.digest}\n" in ran.out
    [shown] = manage("show", "order:7", "--json").json["approvals"]
    assert (shown["content"], shown["preview"]) == ({"order_id": 7}, {"to": "Ada"})


@on_sqlite
def test_show_has_all_that_resolving_needs_within_80_columns(database, manage, in_doubt):
    run = in_doubt()
    operation = run.operations.get(kind="send")
    ran = manage("show", run.id)
    assert f"resolve {operation.id} --attempt 1 " in ran.out
    assert operation.payload_hash in ran.out
    assert "verdict uncertain safe action Ask again, wait, or ask a person." in ran.words
    assert "1: unknown (TimeoutError)" in ran.out
    assert "No answer in 60 s" in ran.out
    assert "effects none known repeat Only a person with" in ran.words
    assert max(len(line) for line in ran.out.splitlines() if "manage.py" not in line) <= 80


@on_sqlite
def test_show_has_stored_errors_and_their_tracebacks_on_request(database, manage, provider):
    provider.before("gather", KeyError("account"))
    run = started(main_job())
    ran = manage("show", run.id)
    assert "Error in gather raised KeyError: 'account'" in ran.words
    assert "draft not stored" in ran.words
    assert "most recent call" not in ran.out
    assert "most recent call" in manage("show", run.id, "-v", 2).out


@on_sqlite
def test_status_is_calm_while_runs_only_wait(database, manage, configure):
    started(main_job())
    careful = pending(started(deliver.s({"to": "a", "body": "b", "confidence": 0.01})))
    started(parrot.s())
    configure(SEND_ENABLED=False)
    durable_agent.api.pause("mail")
    ran = manage("status", "--json")
    assert (ran.code, ran.json["ok"], ran.json["runs"]["completed"]) == (0, True, 1)
    assert ran.json["reasons"] == {"waiting": {"approval": 2}, "blocked": {}}
    assert ran.json["approvals"]["count"] == 2
    assert ran.json["approvals"]["first"][0]["id"] == careful.pk
    assert (ran.json["sending_enabled"], ran.json["paused"]) == (False, ["mail"])
    assert "is False, and only True opens it" in manage("status").words


def test_status_exits_1_for_an_unknown_outcome_even_after_a_cancel(database, manage, in_doubt):
    run = in_doubt()
    operation = run.operations.get(kind="send")
    ran = manage("status")
    assert (ran.code, ran.err) == (1, "A person is needed for 1 blocked run and 1 unknown outcome.")
    assert "1 blocked: unknown_outcome" in ran.words

    assert "may take effect all the same" in manage("cancel", run.id).err
    ran = manage("status", "--json")
    assert (ran.code, ran.json["blocked"]["count"]) == (1, 0)
    assert [one["id"] for one in ran.json["unknown"]["first"]] == [str(operation.id)]
