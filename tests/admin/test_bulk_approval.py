"""Approving many at once."""

import re

import pytest

import durable_agent
from durable_agent import Review, SendTask
from durable_agent.admin.inbox import bulk
from durable_agent.models import Approval
from tests.admin.pages import list_url, url
from tests.admin.reviews import asked, decided, inbox_url, send
from tests.conftest import on_sqlite
from tests.support.world import drain, fresh, pending, started

pytestmark = [on_sqlite, pytest.mark.usefixtures("database")]


def confirmation(user, approvals, **fields):
    chosen = [one.pk for one in approvals]
    return user.post(
        list_url(Approval),
        follow=True,
        action="approve_selected",
        index=0,
        _selected_action=chosen,
        **fields,
    )


def items(page):
    return re.findall(r'name="item" value="([^"]+)"', page.html)


def test_each_is_shown_with_its_digest_and_sent_once(visitor, provider):
    user, approvals = visitor("decide_approval"), [asked("One <blink>"), asked("Two")]
    asked("Not chosen")

    page = confirmation(user, approvals)
    assert (decided(), "blink" in page.tags) == ([], False)
    assert all(words in page.text for words in ["One <blink>", "Two", approvals[0].digest])
    for _ in range(2):
        assert user.post(inbox_url("bulk"), item=items(page), note="Read.").status == 302
    drain()

    assert [reply.body for reply in provider.received["deliver"]] == ["One <blink>", "Two"]
    assert decided() == ["user1 approve"] * 2


def test_what_needs_its_own_page_or_other_reviewers_is_left_out(visitor, task):
    user = visitor("decide_approval")
    other = task(SendTask, send, review=Review("auth.add_user"))
    theirs, careful = pending(started(other.s("Their words"))), asked(confidence=0.1)
    long, plain = asked("x" * 60_000), asked()

    page = confirmation(user, [theirs, careful, long, plain])

    assert items(page) == [f"{plain.pk}:{plain.digest}"]
    assert f"Approval {careful.pk} is in careful review" in page.text
    assert f"Approval {long.pk} is too long" in page.text
    assert "Their words" not in page.html
    by_hand = [f"{one.pk}:{one.digest}" for one in (theirs, careful)]
    assert (
        "Approved 0 of 2."
        in user.post(inbox_url("bulk"), item=by_hand, note="Checked.", follow=True).text
    )
    assert decided() == []


def test_what_changed_is_named_and_not_approved(root, reviewer):
    edited, cancelled, misquoted, same = approvals = [asked() for _ in range(4)]
    quoted = items(confirmation(root, approvals))
    durable_agent.approve(edited, user=reviewer, digest=edited.digest, edits={"body": "New"})
    durable_agent.cancel(cancelled.run)
    quoted[2] = f"{misquoted.pk}:{same.digest}"

    page = root.post(inbox_url("bulk"), item=[*quoted, "nonsense", "9" * 30], follow=True)

    assert "Approved 1 of 6." in page.text
    assert f"Approval {edited.pk} is void. reviewer edited the content." in page.text
    assert f"Approval {cancelled.pk} is void. The run was cancelled." in page.text
    assert url(misquoted) in page.links
    assert [fresh(one).state for one in approvals] == ["void", "void", "pending", "approved"]


def test_it_is_capped(root, monkeypatch):
    monkeypatch.setattr(bulk, "LIMIT", 2)
    approvals = [asked() for _ in range(3)]
    asked(confidence=0.1)

    page = confirmation(root, approvals[:1], select_across=1)
    root.post(inbox_url("bulk"), item=[f"{one.pk}:{one.digest}" for one in approvals])

    assert (len(items(page)), "These are the first 2" in page.text) == (2, True)
    assert decided() == []
