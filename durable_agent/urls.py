"""Include these in the project's URLs: `path("durable/", include("durable_agent.urls"))`."""

from django.urls import URLPattern

app_name = "durable"  # `durable_agent.monitoring.urls` has the name "durable_agent".

urlpatterns: list[URLPattern] = []
