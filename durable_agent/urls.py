"""Include these in the project's URLs: `path("durable/", include("durable_agent.urls"))`."""

from django.urls import URLPattern, path

from durable_agent.web.approvals import approval_page
from durable_agent.web.events import events
from durable_agent.web.files import approval_file
from durable_agent.web.slack import interaction

app_name = "durable"  # `durable_agent.monitoring.urls` has the name "durable_agent".

urlpatterns: list[URLPattern] = [
    path("runs/<uuid:run_id>/events", events, name="events"),
    path("approvals/<int:approval_id>/", approval_page, name="approval"),
    path("approvals/<int:approval_id>/files/<int:number>", approval_file, name="approval_file"),
    path("slack/", interaction, name="slack"),
]
