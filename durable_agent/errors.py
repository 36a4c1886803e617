"""Exceptions that users raise, catch or read."""

from datetime import timedelta


class DurableError(Exception):
    """The base of this app's errors. The message names the thing, the finding and the fix."""


class NotSent(DurableError):
    """Raised by a body: the call was provably not applied, and may pass if tried again."""

    def __init__(self, *args: object, retry_after: float | timedelta | None = None) -> None:
        super().__init__(*args)
        self.retry_after = retry_after


class Unavailable(NotSent):
    """The service said that it is unavailable, but did not say that it turned the call away.

    A router gives that answer after a timeout, while the application behind it works on. So a
    paid call is tried again, and a send has an unknown outcome. `http_errors` also gives this for
    a request that was turned away after the client had already tried again by itself.
    """


class ProviderFailed(DurableError):
    """The provider gave no answer, or a server's error, and may still have applied the call."""


class Refused(DurableError):
    """Raised by a body: the call was provably not applied, and needs a fix."""


class KeyConflict(Refused):
    """Raised by a body: the provider has seen this idempotency key with other parameters."""


class Rejected(DurableError):
    """A reviewer turned the send down, or nobody decided in time."""

    def __init__(self, note: str = "") -> None:
        super().__init__(note)
        self.note = note


class Stale(DurableError):
    """The send is no longer wanted, as its precondition says.

    A precondition raises it to tell reviewers why: `raise Stale("the customer wrote again")`.
    """


class Conflict(DurableError):
    """The request does not fit what is stored now. Nothing was changed."""


class InvalidValue(DurableError, ValueError):
    """A value is too large, too deep, of the wrong type, or cannot be stored."""


class Unsupported(DurableError, TypeError):
    """A task was called, or a canvas was built, in a way that cannot keep the promises."""


class Unreadable(DurableError):
    """A value that is stored by reference is missing, out of reach, or not what was stored."""


class LeaseLost(BaseException):
    """This worker no longer owns the run. Not an `Exception`, so that no body swallows it."""
