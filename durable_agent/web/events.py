"""`runs/<id>/events`: a run's feed as server-sent AG-UI events.

A GET is for a browser's `EventSource`. A POST is for an AG-UI client, and may decide approvals.

Under ASGI, Django gives each request a thread, and would keep that thread's connections until the
response ends. So this view leaves its queries to the follower, even those for the session and the
user, and closes the connections that middleware has opened.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import UUID

from asgiref.sync import sync_to_async
from django.contrib import auth
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import PermissionDenied
from django.core.handlers.asgi import ASGIRequest
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, JsonResponse, StreamingHttpResponse
from django.http.response import HttpResponseBase
from django.views.decorators.cache import cache_control
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.http import require_http_methods

from durable_agent import access, api
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.feed import reading
from durable_agent.feed.following import Follower
from durable_agent.feed.reading import Batch
from durable_agent.models import Approval, Run
from durable_agent.store.connections import OUTAGES

if TYPE_CHECKING:
    from durable_agent.web import agui

View = TypeVar("View", bound=Callable[..., Any])

MAX_BODY_BYTES = 1_000_000

# An EventSource reconnects after so many milliseconds, and quotes the last id that it was given.
_OPENING = "retry: 1000\nid\n\n"
_KEEP_ALIVE = ":\n\n"
_HEADERS = {
    "Content-Type": "text/event-stream",
    "X-Accel-Buffering": "no",  # For nginx.
    "Content-Encoding": "identity",  # Or GZipMiddleware would hold the events back.
}


class _Refusal(Exception):
    def __init__(self, status: int, message: object) -> None:
        self.response = JsonResponse({"error": str(message)}, status=status)


def _never_atomic(view: View) -> View:
    """Exempt it from `ATOMIC_REQUESTS`, or each viewer would take a connection for nothing."""
    for alias in connections:
        view = transaction.non_atomic_requests(alias)(view)
    return view


@_never_atomic
@login_not_required  # Nobody is sent to a login page: a stream cannot show one.
@cache_control(private=True, no_store=True, no_transform=True)
@require_http_methods(["GET", "HEAD", "POST"])
@csrf_protect
def events(request: HttpRequest, run_id: UUID) -> HttpResponseBase:
    try:
        return _respond(request, run_id)
    except _Refusal as refusal:
        return refusal.response
    except OUTAGES:
        if request.method == "GET":  # After any other status, an EventSource gives up for good.
            return HttpResponse(_OPENING, headers=_HEADERS)
        return _Refusal(503, "The database did not answer. Try again.").response


def _respond(request: HttpRequest, run_id: UUID) -> HttpResponseBase:
    from durable_agent.web import agui  # Workers load the URLs too, and need none of AG-UI.

    # To `follow`, None would mean the site's own code, which may see every run.
    user = AnonymousUser() if getattr(request, "user", None) is None else request.user
    given = _carry_out(request, run_id, user) if request.method == "POST" else None
    _close_connections()
    follower = Follower(run_id, None, _while_logged_in(request, user))
    try:
        first = follower.read_now()
    except Conflict as error:
        raise _Refusal(404, error) from None
    stream = _Stream(follower, first, agui.Translator(run_id, given))
    if request.method == "HEAD" or request.headers.get("Last-Event-ID", "none") == stream.end_id():
        return HttpResponse(status=204)  # This also stops an EventSource that has had the end.
    content = stream.achunks() if isinstance(request, ASGIRequest) else stream.chunks()
    return StreamingHttpResponse(content, headers=_HEADERS)


def _carry_out(request: HttpRequest, run_id: UUID, user: Any) -> Any:
    """Read an AG-UI client's request, and make its decisions, as any other view would."""
    from durable_agent.web import agui

    if len(body := request.read(MAX_BODY_BYTES + 1)) > MAX_BODY_BYTES:
        limit = f"The body is larger than the limit of {MAX_BODY_BYTES:,} bytes."
        raise _Refusal(413, f"{limit} Send fewer messages with it.")
    try:
        given = agui.parse(body)
        for decision in agui.decisions_in(given):
            _decide(decision, run_id, user)
    except InvalidValue as error:
        raise _Refusal(400, error) from None
    return given


def _decide(decision: agui.Decision, run_id: UUID, user: Any) -> None:
    try:
        run = access.require_follower(user, run_id)
    except Conflict as error:
        raise _Refusal(404, error) from None
    pk, verdict = decision.approval_id, decision.verdict
    named = Approval.objects.filter(pk=pk, digest=decision.digest).first()
    stale = _Refusal(
        409,
        f"This run has no open approval {pk} with that digest: it is already decided, or its "
        "content has changed. Follow the run again to see what it waits for now.",
    )
    if named is None or named.run_id not in Run.objects.family([run.pk]):
        raise stale
    try:
        if verdict.approved:
            api.approve(named, user=user, digest=decision.digest, note=verdict.note)
        else:
            api.reject(named, user=user, note=verdict.note)
    except PermissionDenied:
        raise _Refusal(403, f"You may not decide approval {pk}.") from None
    except Conflict:  # Its message is for staff, and may quote an error.
        raise stale from None


def _while_logged_in(request: HttpRequest, user: Any) -> Callable[[], Any]:
    """As `reading.as_now`, but anonymous once the session in which the user came has ended."""
    as_now, has_begun = reading.as_now(user), False

    def get_user() -> Any:
        nonlocal has_begun
        session = getattr(request, "session", None)
        if has_begun and session is not None and auth.SESSION_KEY in session:
            again = HttpRequest()
            again.session = type(session)(session.session_key)
            if not auth.get_user(again).is_authenticated:
                return AnonymousUser()
        has_begun = True
        return as_now()

    return get_user


def _close_connections() -> None:
    for one in connections.all(initialized_only=True):
        if not one.in_atomic_block:  # As in a test.
            one.close()


class _Stream:
    """The body of the response: a sync iterator for WSGI and an async one for ASGI."""

    def __init__(self, follower: Follower, first: Batch, translator: agui.Translator) -> None:
        self._follower, self._first, self._translator = follower, first, translator

    def chunks(self) -> Iterator[str]:
        _close_connections()  # Middleware may have used one on the response's way out.
        yield self._opening()
        batches = self._follower.batches()
        try:
            while not self._translator.is_finished and (batch := next(batches, None)):
                yield self._text_of(batch)
        except Conflict as error:
            yield self._translator.error(str(error), "not_found")

    async def achunks(self) -> AsyncIterator[str]:
        await sync_to_async(_close_connections)()
        yield self._opening()
        batches = self._follower.abatches()
        try:
            while not self._translator.is_finished and (batch := await anext(batches, None)):
                yield self._text_of(batch)
        except Conflict as error:
            yield self._translator.error(str(error), "not_found")

    def end_id(self) -> str | None:
        """The event id of the run's end, if it has ended. A resumed or revised run gets another."""
        head = self._follower.reader.head
        return f"{head.status.ended}-{head.sequence}" if head and head.status.ended else None

    def _opening(self) -> str:
        return _OPENING + self._translator.begin() + self._text_of(self._first)

    def _text_of(self, batch: Batch) -> str:
        text = self._translator.translate(batch)
        if self._translator.is_finished and (end_id := self.end_id()):
            return text.removesuffix("\n") + f"id: {end_id}\n\n"  # A field of the last event.
        return text or _KEEP_ALIVE
