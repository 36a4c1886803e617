"""The health and metrics views. Without `METRICS_SECRET`, a caller learns only `ok`."""

from collections.abc import Callable

from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from durable_agent import conf, extras
from durable_agent.reports import health as checkup

View = Callable[[HttpRequest], HttpResponse]


def _for_machines(view: View) -> View:
    """Make a view read-only, uncached, open without a login, and exempt from ATOMIC_REQUESTS.

    In a transaction, a database that is down would raise before the view could report that.
    """
    view = login_not_required(never_cache(require_safe(view)))
    for alias in settings.DATABASES:
        view = non_atomic_requests(alias)(view)
    return view


@_for_machines
def health(request: HttpRequest) -> HttpResponse:
    checks, is_trusted = request.GET.getlist("check"), _has_the_secret(request)
    if checks and not is_trusted:
        return _refusal()
    if mistake := checkup.mistake_in(checks):
        return JsonResponse({"error": mistake}, status=400)
    report = checkup.document(checkup.examine(checks or checkup.CHECKS))
    shown = report if is_trusted else {"ok": report["ok"]}
    return JsonResponse(shown, status=200 if report["ok"] else 503)


@_for_machines
def metrics(request: HttpRequest) -> HttpResponse:
    if not _has_the_secret(request):
        return _refusal()
    try:
        from prometheus_client import CollectorRegistry
        from prometheus_client.exposition import choose_encoder
    except ImportError:
        error = f"The metrics need prometheus-client. {extras.how_to_install('prometheus')}"
        return JsonResponse({"error": error}, status=501)
    from durable_agent.monitoring.prometheus import Collector

    registry = CollectorRegistry()
    registry.register(Collector())
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(registry), content_type=content_type)


def _has_the_secret(request: HttpRequest) -> bool:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    secret = conf.METRICS_SECRET()
    is_bearer = scheme.lower() == "bearer"
    return secret is not None and is_bearer and constant_time_compare(token, secret)


def _refusal() -> HttpResponse:
    error = "Send DURABLE_AGENT['METRICS_SECRET'] as a bearer token."
    return JsonResponse({"error": error}, status=401, headers={"WWW-Authenticate": "Bearer"})
