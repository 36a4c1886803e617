"""Whether an operation matches its receipts, and when a receipt was signed."""

from typing import Any

from django.template import Context, Library

from durable_agent.models import Operation
from durable_agent.reports import statements, verification
from durable_agent.reports.viewers import Viewer

register = Library()
register.filter(statements.signed_at)

MAX_CHAIN = 200  # No page checks a longer one. An operation's then checks only its own receipts.


@register.simple_tag(takes_context=True)
def verification_of(context: Context, operation: Operation) -> dict[str, Any]:
    viewer = Viewer(context["request"].user)
    with_chain = not operation.run.receipts.all()[MAX_CHAIN:].exists()
    problems = verification.problems_of(operation, with_chain=with_chain)
    is_reviewed = operation.decisions.exclude(approval=None).exists()
    return {
        "problems": [viewer.without_hidden_ids(one) for one in problems],
        "with_chain": with_chain,
        "volatile": [] if problems or is_reviewed else operation.payload.volatile,
    }
