"""`slack/`: where Slack reports that somebody has pressed a button."""

from urllib.parse import parse_qs

from django.contrib.auth.decorators import login_not_required
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseForbidden
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST
from pydantic import ValidationError

from durable_agent.slack import clicks, client


@login_not_required
@csrf_exempt  # Slack's signature stands in for both.
@require_POST
def interaction(request: HttpRequest) -> HttpResponse:
    if not client.is_configured():
        raise Http404("This site does not use Slack.")
    if not client.is_signed(request.body, request.headers):
        return HttpResponseForbidden("Slack did not sign this request.", content_type="text/plain")
    payload = parse_qs(request.body.decode()).get("payload", [""])[0]
    try:
        click = clicks.Click.model_validate_json(payload)
    except ValidationError:
        return HttpResponse()  # Not one of our buttons. Slack shows any other answer as a fault.
    clicks.accept(click)
    return HttpResponse()
