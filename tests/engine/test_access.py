"""The public functions with a user: the permission, `VISIBLE`, and the log."""

from unittest.mock import patch

import pytest
from django.core.exceptions import PermissionDenied

import durable_agent as api
from durable_agent import Conflict, Refused, SendTask
from durable_agent.models import Activity, Decision, Run
from durable_agent.store import activity
from tests.admin.pages import everything_stored
from tests.conftest import on_postgresql
from tests.site.tasks import gather, main_job
from tests.support import tenants
from tests.support.outage import Outage
from tests.support.provider import provider
from tests.support.world import fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")

ACME = {"labels": {"tenant": "acme"}}


@pytest.fixture(autouse=True)
def _tenants(configure):
    configure(VISIBLE=tenants.visible)


def failed(task):
    provider.before("draft", Refused())
    return started(main_job(), **ACME)


def waiting(task):
    return started(main_job(), **ACME)


def completed(task):
    return started(gather.s("x"), **ACME)


def unknown(task):
    return Outage(task).hit([1], **ACME)[0]


def undoable(task):
    def refund(effect: str):
        pass

    def charge() -> str:
        return "ch-1"

    undo = task(SendTask, refund)
    charging = task(SendTask, charge, review=None, ref=str, compensate=undo)
    return started(charging.s(), **ACME).operations.get()


def asked(task):
    return pending(waiting(task))


# By name: its permission, what makes a row for it, and its other arguments.
ACTIONS = {
    "resume": ("resume_run", failed, {}),
    "revise": ("revise_run", failed, {"redo": ["gather"]}),
    "cancel": ("cancel_run", waiting, {}),
    "notify": ("notify_run", waiting, {"name": "reply"}),
    "adopt": ("adopt_run", waiting, {}),
    "erase": ("erase_run", completed, {}),
    "resolve": ("resolve_operation", unknown, {"attempt": 1, "note": "Seen.", "abandon": True}),
    "compensate": ("compensate_operation", undoable, {"effect": "ch-1", "note": "Wrong."}),
    "reject": ("decide_approval", asked, {"note": "No."}),
    "approve": ("decide_approval", asked, {}),
}


@on_postgresql
@pytest.mark.parametrize("name", ACTIONS)
def test_an_action_needs_an_active_user_of_the_tenant_with_its_permission(name, task, staff):
    permission, make, arguments = ACTIONS[name]
    row, act = make(task), getattr(api, name)
    arguments = {"digest": row.digest} if name == "approve" else arguments
    idle = staff("acme-idle", permission)
    idle.is_active = False
    stranger = staff("other-olga", *tenants.EVERY_PERMISSION)
    before = everything_stored()

    for user in (idle, staff("acme-una", *tenants.all_but(permission))):
        with pytest.raises(PermissionDenied):
            act(row, user=user, **arguments)
    gone = type(row)(pk=10**9 if isinstance(row.pk, int) else Run().pk)
    refusals = set()
    for one in (row, gone):
        with pytest.raises(Conflict) as refusal:
            act(one, user=stranger, **arguments)
        refusals.add(str(refusal.value).replace(str(one.pk), "ID"))
    assert refusals == {f"No {row._meta.verbose_name} has the id ID."}
    assert everything_stored() == before

    act(row, user=staff("acme-ada", permission), **arguments)
    logs = [*Activity.objects.values_list("username"), *Decision.objects.values_list("username")]
    assert logs == [("acme-ada",)]


def test_an_action_and_its_entry_commit_together(task, staff):
    run, ada = waiting(task), staff("acme-ada", "cancel_run")
    with patch.object(activity, "record", side_effect=KeyError), pytest.raises(KeyError):
        api.cancel(run, user=ada)
    assert fresh(run).state == "waiting"

    api.cancel(run, user=ada)
    api.cancel(run)
    entries = Activity.objects.values_list("action", "run_id", "user_id")
    assert list(entries) == [("cancel", run.pk, str(ada.pk))]


@on_postgresql
def test_only_a_user_who_sees_every_run_pauses(staff):
    for user in (staff("acme-ada", "pause_channel"), staff("una")):
        for act in (api.pause, api.unpause):
            with pytest.raises(PermissionDenied):
                act("mail", user=user)
    api.pause("mail", user=staff("root", "pause_channel"))
    api.unpause()
    entries = Activity.objects.values_list("action", "subject", "username")
    assert list(entries) == [("pause", "mail", "root"), ("unpause", "*", "")]


@on_postgresql
def test_another_tenants_key_notifies_nothing(staff):
    started(main_job(), key="ticket:1", **ACME)
    olga = staff("other-olga", "notify_run")
    for key in ("ticket:1", "ticket:2"):
        with pytest.raises(Conflict, match=f"No run has the key or id '{key}'"):
            api.notify(key, "reply", user=olga)


@on_postgresql
def test_another_tenants_key_gives_neither_its_run_nor_a_test_of_its_input(staff):
    ada, olga = staff("acme-ada"), staff("other-olga")
    run = api.start(gather.s("secret"), key="k", by=ada, **ACME)
    refusals = set()
    for guess in ("secret", "wrong"):
        with pytest.raises(Conflict) as refusal:
            api.start(gather.s(guess), key="k", by=olga, **ACME)
        refusals.add(str(refusal.value))
    assert len(refusals) == 1
    assert str(run.pk) not in refusals.pop()

    assert api.start(gather.s("secret"), key="k", by=staff("acme-bob"), **ACME) == run
    unseen = api.start(gather.s("own"), key="own", by=olga)
    assert api.start(gather.s("own"), key="own", by=olga) == unseen
