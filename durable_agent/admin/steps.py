"""Steps, in a list of their own, each with a page that holds its whole result."""

from django.http import HttpRequest

from durable_agent.admin import shared
from durable_agent.admin.base import PageContext
from durable_agent.admin.lists.steps import StepList
from durable_agent.models import Step
from durable_agent.reports import family
from durable_agent.text import short_name

MAX_RUNS = 20


class StepAdmin(StepList):
    page_related = ("run", "operation")
    stylesheets = shared.STYLESHEETS

    def page_context(self, request: HttpRequest, step: Step) -> PageContext:
        viewer = shared.viewer_of(self, request, step.run)
        own = step.operation if step.operation and viewer.sees(step.operation.run_id) else None
        made = family.made_by(step.run, [step.position], MAX_RUNS, viewer)
        return {
            "title": f"Step {step.position + 1}: {short_name(step.name)}",
            **shared.payloads(viewer),
            "operation": own,
            "approval": own and own.approvals.only("operation_id").last(),
            "made": made.get(step.position) if "run" not in viewer.barred else None,
        }
