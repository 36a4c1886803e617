"""Erasing a customer leaves their words in no table, and leaves other customers alone."""

from io import StringIO

import pytest
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection

from durable_agent import cancel, erase, erase_about, start
from durable_agent.errors import DurableError
from durable_agent.integrations.openai import Answer, chat
from durable_agent.models import Run
from durable_agent.testing.kit import Durable
from project.agent.conversation import follow_up
from project.assistants.briefing import find_tickets
from project.chat.views import send
from project.desk.models import Ticket
from project.desk.schemas import Message
from project.desk.tasks import answer
from project.tests.fake_stripe import FakeStripe


def rows_with(word: str) -> list[str]:
    """From every table but that of the accounts, which are the site's to close."""
    found = []
    with connection.cursor() as cursor:
        for table in set(connection.introspection.table_names()) - {"auth_user"}:
            cursor.execute(f"SELECT * FROM {table}")
            found += [f"{table} {row}" for row in cursor.fetchall() if word in str(row).lower()]
    return sorted(found)


def serve(name: str, durable: Durable, stripe: FakeStripe, reviewer: User) -> None:
    """The customer meets the desk, an assistant, the agent and the chat."""
    address = f"{name}@example.org"
    stripe.add_charge(f"ch_{len(name)}", address, 5_000)
    answer(Message(text=f"I am {name}.", email=f"{name} <{address.upper()}>")).delay()
    durable.drain()
    ticket = Run.objects.latest("pk")
    start(find_tickets.s(f"I am {name}"))
    durable.drain()
    durable.approve(ticket, reviewer)

    asking = [f"Please refund 12.50 to {name}.", "--by=rae", f"--email={address}", f"--name={name}"]
    call_command("agent_start", *asking, stdout=StringIO())
    durable.drain()
    follow_up((agent := Run.objects.latest("pk")).pk, f"It is {name} again.")
    durable.approve(agent, reviewer)

    durable.stub(chat, [Answer(text=f"Hello, {name}.")])
    send(User.objects.create_user(name, address), f"Here is {name}.", "key")
    durable.drain()
    cancel(Run.objects.latest("pk"))
    durable.drain()


@pytest.mark.parametrize("is_pruned", [False, True])
def test_one_customer_goes_and_the_other_stays(
    durable: Durable, stripe: FakeStripe, reviewer: User, is_pruned: bool
) -> None:
    serve("lovelace", durable, stripe, reviewer)
    if is_pruned:
        durable.advance(60)
        call_command("durable", "prune", "--older-than=0s", stdout=StringIO())
        assert not Run.objects.filter(erased_at=None).exists()
    serve("babbage", durable, stripe, reviewer)
    others = rows_with("babbage")
    tables = {row.split()[0] for row in rows_with("lovelace")}
    assert tables >= {"desk_ticket", "agent_followup", "agent_refundrequest"}

    assert erase_about("Lovelace@example.org").is_complete

    left = {row.split()[0] for row in rows_with("lovelace")}
    assert left <= ({"django_celery_results_taskresult"} if is_pruned else set())  # These expire.
    assert rows_with("babbage") == others


def test_one_run_or_one_number_takes_only_its_own_ticket(durable: Durable, reviewer: User) -> None:
    messages = [Message(text="Hello.", id=number, email="kim@example.org") for number in "123"]
    first, *_ = [durable.approve(start(answer(message)), reviewer) for message in messages]

    with pytest.raises(DurableError, match="PermissionDenied"):
        erase_about("kim@example.org", labels={"tenant": "another"})
    erase(first)
    erase_about(2)

    assert (Ticket.objects.get().reference, Run.objects.latest("pk").title) == ("3", "Ticket 3")
