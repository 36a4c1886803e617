"""A workflow and a send get values and errors as they would with no step in between."""

import asyncio
import errno
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from celery import group
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.utils import translation
from django.utils.translation import gettext_lazy
from pydantic import BaseModel

import durable_agent
from durable_agent import (
    Backoff,
    Conflict,
    NotSent,
    PaidTask,
    Rejected,
    Review,
    SendTask,
    Stale,
    StepTask,
    WorkflowTask,
    parallel,
    sleep,
)
from tests.conftest import on_postgresql
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]

BRUSSELS = ZoneInfo("Europe/Brussels")


class Change(BaseModel):
    city: str | None = None
    phone: str | None = None
    at: datetime | None = None


def patch(change: Change):
    provider.call("patch", change.model_dump(exclude_unset=True))


def test_a_send_gets_the_set_fields_and_the_zone_that_its_review_names(task, reviewer):
    def propose() -> Change:
        return Change(city="Ghent", at=datetime(2027, 3, 27, 9, tzinfo=BRUSSELS))

    run = started(task(PaidTask, propose).s() | task(SendTask, patch).s())
    assert pending(run).remarks == [
        "change leaves unset: phone",
        "change.at is in the time zone Europe/Brussels",
    ]
    approved(run, reviewer)
    [body] = provider.received["patch"]
    assert body.keys() == {"city", "at"}
    assert (body["at"] + timedelta(days=1)).isoformat() == "2027-03-28T09:00:00+02:00"


def test_setting_a_field_behind_an_approval_sends_nothing(task, reviewer):
    run = started(task(SendTask, patch).s(Change(city="Ghent")))
    approval = pending(run)
    durable_agent.approve(approval, user=reviewer, digest=approval.digest)
    payload = approval.operation.payload
    payload.arguments_json = payload.arguments_text.replace('["phone","at"]', '["at"]')
    payload.save()
    drain()
    assert provider.count("patch") == 0


def test_a_replay_that_sets_another_field_is_another_input(task):
    change, step = {"city": "Ghent"}, task(StepTask, patch)

    def flow():
        step(Change(**change))
        sleep(60)

    run = started(task(WorkflowTask, flow).s())
    change["phone"] = None
    advance(61)
    assert (fresh(run).state, provider.count("patch")) == ("blocked", 1)


class Move(Change):
    street: str = "Quay"


class Visit(BaseModel):
    change: Change


NINE = datetime(2027, 3, 27, 9, tzinfo=BRUSSELS)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Change(city="Ghent"), Change(city="Ghent", phone=None)),
        ({"city": None, "phone": None, "at": None}, Change()),
        (datetime.fromisoformat(NINE.isoformat()), NINE),
        (Visit(change=Move(street="Quay")), Visit(change=Move(street="Lane"))),
    ],
)
@pytest.mark.parametrize("canvas", [lambda one: one, lambda one: group([one, one.clone()])])
def test_a_start_key_tells_apart_what_plain_data_does_not(task, canvas, first, second):
    def echo(value):
        return value

    step = task(StepTask, echo)
    run = durable_agent.start(canvas(step.s(first)), key="change")
    assert durable_agent.start(canvas(step.s(first)), key="change") == run
    with pytest.raises(Conflict, match="other tasks or input"):
        durable_agent.start(canvas(step.s(second)), key="change")


UNSET = {"city": None, "phone": None, "at": None}
GHENT, MOVE = UNSET | {"city": "Ghent"}, UNSET | {"phone": "1", "street": "Lane"}


@pytest.mark.parametrize(
    ("edited", "sent"),
    [
        ([MOVE, GHENT], [{"phone": "1", "street": "Lane"}, {"city": "Ghent"}]),
        ([MOVE | {"phone": "2"}], [{"phone": "2", "street": "Lane"}]),
        ([MOVE, MOVE], [{"phone": "1", "street": "Lane"}] * 2),
        (
            [MOVE | {"street": "Row"}, GHENT | {"city": "Spa"}, {"phone": "3"}],
            [{"phone": "1", "street": "Row"}, {"city": "Spa"}, {"phone": "3"}],
        ),
    ],
)
def test_an_item_of_an_edited_list_keeps_its_class_and_set_fields(task, reviewer, edited, sent):
    def patch_all(changes: list[Change]):
        provider.call("patch", [change.model_dump(exclude_unset=True) for change in changes])

    send = task(SendTask, patch_all, review=Review(editable=["changes"]))
    run = started(send.s([Change(city="Ghent"), Move(phone="1", street="Lane")]))
    approved(run, reviewer, edits={"changes": edited})
    assert provider.received["patch"] == [sent]


def test_a_deploy_may_turn_a_tuple_into_a_list(task):
    def count(items):
        return len(items)

    kinds, step = [tuple], task(StepTask, count)

    def flow():
        step(kinds[-1]("ab"))
        sleep(60)

    run = started(task(WorkflowTask, flow).s())
    kinds.append(list)
    advance(61)
    assert fresh(run).state == "completed"


@pytest.mark.parametrize(("base", "options"), [(StepTask, {}), (SendTask, {"review": None})])
def test_a_revised_fan_out_takes_over_no_child_that_had_other_fields_set(task, base, options):
    step = task(base, patch, **options)

    def flow(fields):
        parallel([step.s(Change(city="Liège")), step.s(Change(**fields))])

    run = started(task(WorkflowTask, flow).s({"city": "Ghent"}))
    durable_agent.revise(run, input={"city": "Ghent", "phone": None})
    drain()
    again = [] if base is SendTask else [{"city": "Ghent", "phone": None}]
    assert provider.received["patch"][2:] == again
    assert fresh(run).state == ("completed" if again else "blocked")


def test_lazy_text_is_stored_in_the_language_of_the_call(task):
    def echo(value):
        return value

    text = gettext_lazy("Password reset")
    with translation.override("de"):
        run = durable_agent.start(task(StepTask, echo).s({text: [text]}))
    drain()
    assert fresh(run).result == {"Passwort zurücksetzen": ["Passwort zurücksetzen"]}


def invalid_user():
    User.objects.get_or_create(username="kim")
    User(username="kim", password="x", email="nope", first_name="a" * 200).full_clean()


def throw(error, cause=None):
    raise error from cause


class Batch(ExceptionGroup):
    def __new__(cls, errors):
        return super().__new__(cls, "A batch failed.", errors)


class Declined(Exception):
    def __init__(self, order, customer=None):
        super().__init__(f"Order {order} was declined.")
        self._order, self.customer = order, customer

    @property
    def order(self):
        return self._order


class Banned(Exception):
    def __init__(self, user):
        super().__init__(f"{user} is banned.")
        self.user = user


def by_field(error):
    return error.message_dict, [one.code for ones in error.error_dict.values() for one in ones]


ERRORS = {
    "full_clean": (invalid_user, by_field),
    "file": (
        lambda: throw(OSError(errno.EXDEV, "Another device", "a", None, "b")),
        lambda error: (error.filename, error.filename2, str(error)),
    ),
    "import": (lambda: __import__("no_such_module"), lambda error: error.name),
    "groups": (
        lambda: throw(ExceptionGroup("All", [Batch([KeyError((1, 2))]), ValidationError("No.")])),
        lambda error: (type(error.exceptions[0]), repr(error.exceptions[0].exceptions), str(error)),
    ),
    "large_group": (
        lambda: throw(ExceptionGroup("All", [*map(KeyError, range(5000)), OSError()])),
        lambda error: error.subgroup(OSError) is not None,
    ),
    "private": (lambda: throw(Declined(5)), lambda error: (error.order, str(error))),
    "row": (
        lambda: throw(Banned(User(username="kim"))),
        lambda error: (isinstance(getattr(error, "user", None), str), str(error)),
    ),
    "long_value": (
        lambda: throw(ValidationError("Not %(value).3s.", "bad", {"value": "a" * 20_000})),
        lambda error: (error.messages, error.code),
    ),
    "cause": (lambda: throw(ValueError("No."), KeyError("a")), lambda error: repr(error.__cause__)),
}


@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_reads_as_it_does_without_a_step(task, kind):
    act, read = ERRORS[kind]
    seen = []

    def fail():
        act()

    step = task(StepTask, fail, retries=Backoff(attempts=1))

    def flow():
        try:
            step()
        except Exception as error:
            seen.append((type(error), read(error)))
        sleep(60)

    with pytest.raises(Exception) as plain:  # noqa: PT011
        act()
    started(task(WorkflowTask, flow).s())
    advance(61)
    assert seen == [(plain.type, read(plain.value))] * 2


@pytest.mark.parametrize(
    ("base", "members", "tries", "state"),
    [
        (StepTask, [NotSent(), OSError()], 2, "failed"),
        (StepTask, [TypeError()], 1, "failed"),
        (StepTask, [OSError(), ExceptionGroup("Inner", [TypeError()])], 1, "failed"),
        (StepTask, [Rejected("No.")], 1, "rejected"),
        (StepTask, [Stale()], 1, "cancelled"),
        (StepTask, [Rejected("No."), TypeError()], 1, "failed"),
        (PaidTask, [NotSent()], 1, "blocked"),  # Another task of the group may have called.
    ],
)
def test_the_engine_judges_a_group_by_its_members(task, base, members, tries, state):
    def fail():
        provider.call("fail")
        raise ExceptionGroup("All", members)

    run = started(task(base, fail, retries=Backoff(attempts=2)).s())
    advance(600)
    assert (provider.count("fail"), fresh(run).state) == (tries, state)


def test_an_edit_sets_only_the_field_that_it_changes(task, reviewer):
    send = task(SendTask, patch, review=durable_agent.Review(editable=["phone"]))
    approved(started(send.s(Change())), reviewer, edits={"phone": "09"})
    assert provider.received["patch"] == [{"phone": "09"}]


def test_a_refused_result_keeps_its_set_fields_until_the_annotation_is_mended(task):
    def buy() -> int:
        provider.call("buy")
        return Change(city="Ghent")

    run = started(task(PaidTask, buy).s())
    buy.__annotations__["return"] = Change
    task(PaidTask, buy)
    durable_agent.resume(run)
    drain()
    assert (fresh(run).result.model_fields_set, provider.count("buy")) == ({"city"}, 1)


def test_an_unedited_approval_gives_back_the_content_itself(task, reviewer):
    def flow():
        content = durable_agent.approval({"change": Change(city="Ghent"), "n": 1}, title="Move")
        return sorted(content["change"].model_fields_set)

    assert approved(started(task(WorkflowTask, flow).s()), reviewer).result == ["city"]


def test_a_run_that_fails_in_a_task_group_is_resumed_at_its_step(task):
    provider.before("patch", KeyError("Once."))
    step = task(StepTask, patch)

    async def flow():
        async with asyncio.TaskGroup() as group:
            group.create_task(step(Change()))

    run = started(task(WorkflowTask, flow).s())
    assert run.state == "failed"
    durable_agent.resume(run)
    drain()
    assert fresh(run).state == "completed"


def test_a_group_waits_as_long_as_a_member_asks(task):
    provider.before("patch", ExceptionGroup("All", [NotSent(retry_after=600)]))
    run = started(task(StepTask, patch).s(Change()))
    advance(300)
    assert fresh(run).state == "waiting"
    advance(400)
    assert fresh(run).state == "completed"
