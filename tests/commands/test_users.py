"""`--user` on every verb, and `log`."""

import json
from base64 import b64decode

import pytest

import durable_agent
from durable_agent import Refused
from durable_agent.management.verbs import VERBS
from tests.admin.pages import everything_stored
from tests.site.tasks import main_job
from tests.support import tenants
from tests.support.world import approved, pending, started

pytestmark = pytest.mark.django_db(transaction=True)

NOTE = "--note Seen"
# Each verb that takes a user. RUN, OPERATION and APPROVAL stand for rows of the tenant `acme`.
LINES = f"""
    list
    list operations
    list approvals
    list --parent RUN
    show RUN
    show FAILED -v 2
    log
    log RUN
    status
    check
    audit
    verify
    export ledger
    export receipts
    export disclosure OPERATION
    approve APPROVAL --digest d
    reject APPROVAL {NOTE}
    reject --state pending --yes {NOTE}
    resolve OPERATION --attempt 1 --abandon {NOTE}
    resolve --state unknown --abandon --dry-run {NOTE}
    resolve --each FILE {NOTE}
    compensate OPERATION --effect e {NOTE}
    resume FAILED
    resume --state failed --yes
    revise FAILED
    budget RUN
    budget RUN --calls 1000
    notify RUN reply
    adopt --restored
    cancel RUN
    cancel --state blocked --yes
    erase FAILED
    erase --state cancelled --yes
    pause
    unpause
""".strip().splitlines()


def timeless(export):
    """What its signed lines say, less the time at which they were signed."""
    signed = [b64decode(json.loads(line)["payload"]) for line in export.splitlines()]
    return [json.loads(statement)["predicate"] | {"at": None} for statement in signed]


@pytest.fixture
def run_all(manage, configure, provider, reviewer, file):
    """Gives the output of each line. Ids are those of rows that do not exist until `fill`."""
    configure(VISIBLE=tenants.visible)
    names = dict.fromkeys(["RUN", "FAILED", "OPERATION"], "01a2cb9b-6a9e-799d-9d21-74f0d74ad874")
    names["APPROVAL"] = "987654"

    def fill():
        acme = {"labels": {"tenant": "acme"}}
        provider.after("deliver", TimeoutError("planted"))
        blocked = approved(started(main_job("planted"), **acme), reviewer, note="planted")
        provider.before("draft", Refused("planted"))
        names["FAILED"] = str(started(main_job("planted"), **acme).pk)
        run = started(main_job("planted"), **acme)
        names.update(RUN=str(run.pk), APPROVAL=str(pending(run).pk))
        names["OPERATION"] = str(blocked.operations.get(state="unknown").pk)

    def run(user):
        names["FILE"] = str(file(f"operation,attempt,ref\n{names['OPERATION']},1,m-1"))
        said = {}
        for line in LINES:
            ran = manage(*(names.get(word, word) for word in line.split()), "--user", user)
            out = timeless(ran.out) if line.split() == ["export", "receipts"] else ran.out
            text = f"{ran.code} {out} {ran.err}"
            for name in ("RUN", "FAILED", "OPERATION"):
                text = text.replace(names[name], "ID")
            said[line] = text.replace(f"'{names['APPROVAL']}'", "ID")
        return said

    run.fill = fill
    return run


def test_the_lines_cover_every_verb_that_takes_a_user():
    takers = {name for name, verb in VERBS.items() if verb.takes_user}
    assert {line.split()[0] for line in LINES} == takers


def test_another_tenant_is_told_the_same_as_by_an_empty_database(run_all, staff):
    staff("other-olga", *tenants.EVERY_PERMISSION)
    empty = run_all("other-olga")
    run_all.fill()
    before = everything_stored()
    assert run_all("other-olga") == empty
    assert everything_stored() == before


def test_a_user_with_no_permission_changes_nothing(run_all, staff):
    staff("acme-una")
    run_all.fill()
    before = everything_stored()
    run_all("acme-una")
    assert everything_stored() == before


def test_payloads_need_their_permission(run_all, staff):
    staff("acme-una", *tenants.all_but("view_payload"))
    run_all.fill()
    said = run_all("acme-una")
    assert [line for line, text in said.items() if "planted" in text or "--traceback" in text] == []
    assert "need the permission view_payload" in " ".join(said["    show RUN"].split())


def test_the_log_lists_actions_and_decisions_together(manage, reviewer, staff):
    staff("root", "pause_channel")
    run = started(main_job(), key="job")
    manage("pause", "mail", "--user", "root")
    approved(run, reviewer)
    durable_agent.cancel(run)

    entries = manage("log", "--json").json["entries"]
    assert [(one["action"], one["user"], one["subject"]) for one in entries] == [
        ("cancel", None, None),
        ("approve", "reviewer", "deliver"),
        ("pause", "root", "mail"),
    ]
    assert len(manage("log", "job", "--json").json["entries"]) == 2
    assert manage("log", "--by", "root").words.endswith("channel pause by root: mail")
    assert "cancel by a program" in manage("show", "job").words
