"""Exceptions that users raise, catch or read."""

from datetime import timedelta


class DurableError(Exception):
    """The base class of this app's errors."""


class NotSent(DurableError):
    """Raise it in a body when the call provably had no effect, and may pass later. It is retried.

    `retry_after` is the least time to wait before the next try.
    """

    def __init__(self, *args: object, retry_after: float | timedelta | None = None) -> None:
        super().__init__(*args)
        self.retry_after = retry_after


class Unavailable(NotSent):
    """The service is down, and may still have acted. A send is unknown, and other steps retry.

    A router gives such an answer after a timeout, while the application behind it works on.
    `http_errors` also gives this for a request that was turned away after the client had already
    tried again by itself.
    """


class ProviderFailed(DurableError):
    """The provider gave no answer, or a server's error, and may still have applied the call."""


class Refused(DurableError):
    """Raise it in a body when the call provably had no effect, and needs a fix. The step fails."""


class KeyConflict(Refused):
    """Raise it in a body when the provider has seen this idempotency key with other parameters.

    The run blocks as `key_conflict`.
    """


class Rejected(DurableError):
    """A send or `approval()` raises it when a reviewer says no, or when nobody decides in time.

    Its `note` is the reviewer's reason. A run that does not catch it ends as `rejected`.
    """

    def __init__(self, note: str = "") -> None:
        super().__init__(note)
        self.note = note


class Stale(DurableError):
    """A send raises it when its `precondition` says that it is no longer wanted.

    A run that does not catch it ends as `cancelled`. A precondition may raise it itself, to give
    the reason. After `Stale("the customer wrote again")`, reviewers read "This was withdrawn,
    because the customer wrote again." A reason that ends as a sentence does is shown as it is.
    Whoever may read the approval sees it, and that may be a customer.
    """


class Conflict(DurableError):
    """The request does not fit what is stored now. Nothing was changed."""


class InvalidValue(DurableError, ValueError):
    """A value is too large, too deep, of the wrong type, or cannot be stored."""


class Unsupported(DurableError, TypeError):
    """A task was called, or a canvas was built, in a way that cannot keep the promises."""


class Unreadable(DurableError):
    """A stored value is erased, lacks its encryption key, or cannot be read from `STORAGE`."""


class LeaseLost(BaseException):
    """This worker no longer owns the run. Not an `Exception`, so that no body swallows it."""
