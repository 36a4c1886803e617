"""Deleting the site's own rows when runs or a customer are erased. `apps.py` connects it."""

from collections.abc import Mapping, Sequence
from typing import Any

from django.core.exceptions import PermissionDenied
from django.db.models import Q

from durable_agent.models import Run
from project.agent.models import FollowUp, RefundRequest
from project.desk.models import Ticket


def forget(
    runs: Sequence[Run], about: Sequence[str], labels: Mapping[str, Any], **kwargs: Any
) -> None:
    """`about` also finds the tickets whose runs were pruned. Refunds stay, as the books."""
    if about and labels:  # With tenants, filter the rows of `about` by these instead.
        raise PermissionDenied("These tables have no tenant, so no part can be cleared alone.")
    theirs = of_the_runs = Q(run_id__in=[run.pk for run in runs])
    for one in about:
        theirs |= Q(email__iexact=one) | Q(email__iendswith=f"<{one}>") | Q(reference__iexact=one)
        RefundRequest.objects.filter(customer__iexact=one).delete()
    tickets = Ticket.objects.filter(theirs)
    FollowUp.objects.filter(of_the_runs | Q(run_id__in=tickets.values("run_id"))).delete()
    tickets.delete()
