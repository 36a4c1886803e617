"""The site that uvicorn and gunicorn serve in `test_events_served.py`."""

from functools import partial

from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.contrib.staticfiles.views import serve
from django.http import HttpResponse
from django.middleware.csrf import get_token
from django.urls import include, path

PAGE = """<!doctype html><link rel="icon" href="data:,"><script type="module">
import { watch } from "/static/durable_agent/watch.js";
watch("/durable/runs/%s/events", (run) => (window.run = run), { csrfToken: "%s" });
</script>"""


class LoginRequiredUnlessInABurst(LoginRequiredMiddleware):
    """Django's own looks the user up on the request's connection, before any view has a say."""

    def process_view(self, request, *view):
        return None if "burst" in request.GET else super().process_view(request, *view)


@login_not_required
def page(request, run_id):
    return HttpResponse(PAGE % (run_id, get_token(request)))


urlpatterns = [
    path("durable/", include("durable_agent.urls")),
    path("page/<uuid:run_id>", page),
    path("static/<path:path>", login_not_required(partial(serve, insecure=True))),
]
