"""What the demo says."""

from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from durable_agent.models import Run
from project.demo.mailserver import HOST, Arrival
from project.desk.models import Ticket

console = Console(highlight=False, markup=False, emoji=False)

_BROKERS = {"folder": "a folder", "redis": "Redis", "amqp": "RabbitMQ"}
_SHOWN = 4


def opening(*, database: str, broker: str, model: str | None, port: int) -> None:
    console.print("\ndurable_agent: a support desk that survives a crash", style="bold")
    facts, through = Table.grid(padding=(0, 2)), _BROKERS.get(broker, broker)
    facts.add_row("Runs", f"in {database}, by a Celery worker with {through} as its broker")
    template = "from a template (OPENAI_BASE_URL and OPENAI_MODEL name a model)"
    facts.add_row("Drafts", template if model is None else f"by {model}")
    facts.add_row("Mail", f"to {HOST}:{port} over STARTTLS, and no further")
    _under(facts, "dim")


def drafts(tickets: Sequence[Ticket], started: int, total: int) -> None:
    part = f" (the first {started:,} of {total:,} messages)" if total > started else ""
    _step(f"{_count(started, 'draft')} waiting for approval{part}. Nothing has been sent.")
    for ticket in tickets[:_SHOWN]:
        line = Text.assemble((f"#{ticket.pk:<4} ", "dim"), _printable(ticket.text))
        line.truncate(console.width - 4, overflow="ellipsis")
        _under(line)
    if len(tickets) > _SHOWN:
        _under(f"and {len(tickets) - _SHOWN:,} more", "dim")


def approved(number: int, username: str, arrived: int) -> None:
    _step(f"Approved {number} as {username}. The mail server has {_count(arrived, 'message')}.")


def killed(ticket: Ticket) -> None:
    _step(f"Approved #{ticket.pk}, and killed the worker (SIGKILL) in the middle of the send.")
    _under("The mail server had stored the message, but had not yet said so.", "dim")


def noticed(run: Run) -> None:
    _step(f"Started a new worker. The interrupted run is {run.state}.")
    _under(run.detail, "dim")


def verdict(counts: Table, is_right: bool) -> None:
    _step("Held the mail server's own record against the ledger.")
    _under(counts)
    if is_right:
        console.print("\nNothing went twice, and the receipts verify.", style="bold green")
    else:
        console.print("\nA count is wrong.", style="bold red")


def chat_invitation(
    *, chat: str, customer: str, password: str, model: str | None, has_stripe: bool
) -> None:
    _log_in("Be a customer", customer, password)
    console.print('  Write "refund 12.50" in the chat, and confirm it:')
    console.print(f"  {chat}", style="cyan", soft_wrap=True)
    payments = "Stripe" if has_stripe else "a stand-in for Stripe"
    _under(f"Answers come from {model or 'a stand-in model'}, and refunds go to {payments}.", "dim")


def invitation(
    *, approvals: str, waiting: int, unknown: str, message_id: str, username: str, password: str
) -> None:
    _log_in("Be the manager", username, password)
    drafts = f", and the {_count(waiting, 'draft')} left" if waiting else ""
    console.print(f"  Approve or reject that refund{drafts}:")
    console.print(f"  {approvals}", style="cyan", soft_wrap=True)
    console.print("  Resolve the unknown send. It did arrive, as")
    console.print(f"  {message_id}", soft_wrap=True)
    console.print(f"  {unknown}", style="cyan", soft_wrap=True)
    console.print("\nPress Enter, say in mid-answer, to kill the worker and the web server.")
    console.print("Mail shows here as it arrives. Ctrl-C stops everything.", style="dim")


def restarted() -> None:
    console.print("  Killed the worker and the web server (SIGKILL), and started new ones.")


def arrival(arrival: Arrival, copies: int) -> None:
    again = f", copy {copies}" if copies > 1 and arrival.ticket else ""
    recipients = ", ".join(arrival.recipients)
    console.print(f"  Arrived: {arrival.message_id} for {recipients}{again}", soft_wrap=True)
    if not arrival.ticket:  # It asks the manager for a decision, and has the link.
        for line in filter(None, arrival.body.splitlines()):
            console.print(f"    {_printable(line)}", style="cyan", soft_wrap=True)


def refund(cents: int, currency: str) -> None:
    console.print(f"  Refunded by the stand-in for Stripe: {cents / 100:.2f} {currency.upper()}")


def closing() -> None:
    said = "Unfinished runs are now cancelled. `manage.py durable list` shows every run."
    console.print(said, style="dim")


def _log_in(role: str, username: str, password: str) -> None:
    console.print(f"\n{role}. Log in as {username} with the password {password}", style="bold")


def _step(sentence: str) -> None:
    console.print(Text.assemble("\n", ("• ", "cyan"), (sentence, "bold")))


def _under(content: RenderableType, style: str = "none") -> None:
    console.print(Padding(content, (0, 0, 0, 2), style=style, expand=False))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _printable(text: str) -> str:
    """A customer's words on one line, with nothing that a terminal would obey."""
    return " ".join("".join(c if c.isprintable() else " " for c in text[:500]).split())
