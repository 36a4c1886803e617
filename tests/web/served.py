"""The site that uvicorn and gunicorn serve in `test_events_served.py`."""

from functools import partial

from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.contrib.staticfiles.views import serve
from django.http import HttpResponse
from django.template import Engine, RequestContext
from django.urls import include, path

from tests.docs import markdown

PAGE = """<!doctype html><link rel="icon" href="data:,"><script type="module">
import { watch } from "/static/durable_agent/watch.js";
const url = "/durable/runs/{{ run.id }}/events";
watch(url, (run) => (window.run = run), { csrfToken: "{{ csrf_token }}" });
</script>"""


class LoginRequiredUnlessInABurst(LoginRequiredMiddleware):
    """Django's own looks the user up on the request's connection, before any view has a say."""

    def process_view(self, request, *view):
        return None if "burst" in request.GET else super().process_view(request, *view)


@login_not_required
def page(request, run_id):
    """With the page in the docs, too."""
    [shown] = [one.text for one in markdown.named("watching.md").blocks if one.language == "html"]
    template = Engine(libraries={"static": "django.templatetags.static"}).from_string(PAGE + shown)
    return HttpResponse(template.render(RequestContext(request, {"run": {"id": run_id}})))


urlpatterns = [
    path("durable/", include("durable_agent.urls")),
    path("page/<uuid:run_id>", page),
    path("static/<path:path>", login_not_required(partial(serve, insecure=True))),
]
