"""The operator's console. Its pages change things only through `durable_agent.api`."""

from django.apps import apps
from django.contrib import admin

from durable_agent.admin.activity import ActivityAdmin
from durable_agent.admin.approvals import ApprovalAdmin
from durable_agent.admin.channels import ChannelAdmin
from durable_agent.admin.operations import OperationAdmin
from durable_agent.admin.overview import Overview, OverviewAdmin
from durable_agent.admin.receipts import ReceiptAdmin
from durable_agent.admin.runs import RunAdmin
from durable_agent.admin.steps import StepAdmin
from durable_agent.models import Activity, Approval, Channel, Operation, Receipt, Run, Step

_ADMINS = {
    Activity: ActivityAdmin,
    Approval: ApprovalAdmin,
    Channel: ChannelAdmin,
    Operation: OperationAdmin,
    Overview: OverviewAdmin,
    Receipt: ReceiptAdmin,
    Run: RunAdmin,
    Step: StepAdmin,
}


def register(site: admin.AdminSite) -> None:
    """Put the console on this site. A model that the site has already keeps its own admin."""
    for model, pages in _ADMINS.items():
        if not site.is_registered(model):
            site.register(model, pages)


if apps.is_installed("django.contrib.admin"):
    register(admin.site)
