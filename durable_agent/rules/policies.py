"""Policies that users put on their tasks."""

import math
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeAlias
from uuid import UUID

from durable_agent.errors import InvalidValue
from durable_agent.rules import permissions

Duration: TypeAlias = float | timedelta

DEFAULT_SETTLE = 60

# What `score=` returns for content that has no score. Unlike None, it is not a failure to score.
UNSCORED = object()
"""What `score=` returns for content that has no score. Unlike `None`, it is no failure to score."""

# The `who` of a review that is decided by the user who started the run, and by nobody else.
STARTER = "starter"


def seconds(duration: Duration, what: str = "A duration") -> float:
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise InvalidValue(f"{what} is {duration!r}. Give seconds or a timedelta, 0 or more.")
    return float(value)


def count(value: int, what: str, *, least: int) -> int:
    if type(value) is not int or value < least:
        raise InvalidValue(f"{what} is {value!r}. Give a whole number, {least} or more.")
    return value


@dataclass(frozen=True)
class Backoff:
    """How a step is retried. Give it as `retries=`.

    Attributes:
        attempts: The most tries, the first included.
        first: The first wait. Each later one doubles, and jitter takes off up to half. A provider's
            `Retry-After` lengthens a wait, up to a day.
        max: The longest wait.
        deadline: No try starts later than this after the first failure.
        patience: For this long after the first failure, a try that finds the service down is not
            counted among the `attempts`.
    """

    attempts: int = 5
    first: Duration = 1
    max: Duration = 300
    deadline: Duration | None = None
    patience: Duration = 0

    def __post_init__(self) -> None:
        count(self.attempts, "Backoff's attempts", least=1)
        first = seconds(self.first, "Backoff's first")
        longest = seconds(self.max, "Backoff's max")
        seconds(self.deadline or 0, "Backoff's deadline")
        if seconds(self.patience, "Backoff's patience") and not (first and longest):
            raise InvalidValue(
                "This Backoff has patience and no wait, so it would call without a pause. "
                "Give first= and max= above 0."
            )

    def tries_left(self, failures: int, *, outages: int, elapsed: float) -> int:
        """`outages` are those of the `failures` that found the service away."""
        is_patient = elapsed < seconds(self.patience)
        return self.attempts - failures + (outages if is_patient else 0)

    def wait(
        self, failures: int, *, elapsed: float, at_least: float, exactly: float | None = None
    ) -> float | None:
        """Seconds until the next try, or None if that would be past the deadline.

        In an outage the waits stop doubling, and grow to a tenth of its length instead. So work
        goes on soon after its end.
        """
        doubled = seconds(self.first) * 2.0 ** (min(failures, self.attempts, 64) - 1)
        in_an_outage = elapsed / 10 if failures >= self.attempts and self.patience else 0
        ceiling = min(max(doubled, in_an_outage), seconds(self.max))
        delay = max(random.uniform(ceiling / 2, ceiling) if exactly is None else exactly, at_least)
        if self.deadline is not None and elapsed + delay > seconds(self.deadline):
            return None
        return delay


#: The `retries` of a task that says nothing about them.
DEFAULT_RETRIES = Backoff(patience=timedelta(days=1))


@dataclass(frozen=True)
class Limit:
    """How much of a step may run, across all workers. Give it as `limit=`.

    A run with no room waits as `limit`, and holds no worker.

    Attributes:
        concurrent: The most that run at once. A worker that dies gives up its place, and so does a
            call that is past its `timeout`.
        per_second: The most starts in any second, up to 10,000. `0.1` means one in any ten seconds.
        key: With none, the limit covers the task. All the tasks that give the same name share one
            limit. A function takes the task's arguments, and each value that it gives has a limit
            of its own.
    """

    concurrent: int | None = None
    per_second: float | None = None
    key: str | Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if self.concurrent is None and self.per_second is None:
            raise InvalidValue("This Limit limits nothing. Give it concurrent= or per_second=.")
        if self.concurrent is not None:
            count(self.concurrent, "Limit's concurrent", least=1)
        rate = self.per_second
        if rate is not None and not (type(rate) in (int, float) and 0 < rate <= 10_000):
            raise InvalidValue(f"Limit's per_second is {rate!r}. Give over 0, and up to 10,000.")


def window(per_second: float) -> tuple[int, float]:
    """A rate as so many starts in any span of so many seconds."""
    starts = max(int(per_second), 1)
    return starts, starts / per_second


@dataclass(frozen=True)
class ProviderKey:
    """Declares that the provider de-duplicates on `current().idempotency_key`.

    Attributes:
        scope: Where a key holds, such as an account or a region. A call is repeated only in the
            scope of its earlier attempts. It is stored in the ledger, so it must not be a secret.
        retention: How long the provider remembers a key, from its first attempt. It must cover the
            repeat's `timeout` plus `settle`.
    """

    scope: str
    retention: Duration

    def __post_init__(self) -> None:
        seconds(self.retention, "ProviderKey's retention")
        if not isinstance(self.scope, str) or not self.scope.isprintable() or not self.scope:
            raise InvalidValue(
                f"ProviderKey's scope is {self.scope!r}. Name where the key holds, such as "
                "'stripe:acct_1'."
            )


@dataclass(frozen=True)
class Clues:
    """What a person can look for at the provider, by label."""

    #: Ids that we gave the call. Like an effect's id, they are no payload.
    ids: Mapping[str, str] = field(default_factory=dict)
    #: Taken from its arguments, so they are shown only to those who may see payloads.
    details: Mapping[str, str] = field(default_factory=dict)
    #: What the call returns if it takes effect, and the effect's id, where these are known ahead.
    result: Any = None
    ref: str | None = None


@dataclass(frozen=True)
class Found:
    """A lookup's answer that an effect exists.

    Attributes:
        ref: The provider's id for the effect. It must be the id that the task's `ref` gives, or one
            effect reads as two.
        result: What the call would have returned, if the next step or `outcome` needs that.
    """

    ref: str
    result: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.ref, str | int | UUID) or not str(self.ref).strip():
            raise InvalidValue(
                f"Found's ref is {self.ref!r}. Give the provider's id of the effect."
            )


@dataclass(frozen=True)
class Absent:
    """A lookup's answer that the provider has no such effect, and would show it if it had.

    It counts only once `settle` has passed since the last attempt's deadline.
    """


@dataclass(frozen=True)
class Review:
    """Who must approve a send, what they may change, and how they hear of it.

    Attributes:
        who: A permission, a function of `(user, run)`, or `"starter"` for the user given to
            `start(by=...)`. The default is `"durable_agent.decide_approval"`.
        quorum: How many different users must approve. One rejection is enough.
        exclude_starter: Whether the user who started the run is barred from deciding.
        editable: The paths of the fields that a reviewer may change, such as `"reply.body"`. If the
            task has one argument, `"body"` will do.
        expires: How long to wait for a decision, after which the send raises `Rejected`. By default
            it waits for ever.
        careful_below: The score below which the review is careful, and an approval needs a note.
        mail: Whether to mail the reviewers a link, or a function from the run to the users who may
            be mailed. By default, `MAIL_REVIEWERS` decides.
        slack: The id of the Slack channel to ask in, or a function from the run to one.
        slack_content: Whether that channel is shown the content. By default it is, unless the run
            has a tenant and the channel is fixed.
    """

    who: str | Callable[[Any, Any], bool] = permissions.DECIDE
    quorum: int = 1
    exclude_starter: bool = False
    editable: Sequence[str] = ()
    expires: Duration | None = None
    careful_below: float = 0.5
    mail: bool | Callable[[Any], Iterable[Any]] | None = None
    slack: str | Callable[[Any], str | None] | None = None
    slack_content: bool | None = None

    def __post_init__(self) -> None:
        count(self.quorum, "Review's quorum", least=1)
        seconds(self.expires or 0, "Review's expires")
        if self.who == STARTER:
            if self.quorum > 1 or self.exclude_starter:
                raise InvalidValue(
                    f"Review's who is {STARTER!r}, which is one person, so it could never be "
                    "approved with a quorum or exclude_starter. Ask the others in a second review."
                )
        elif not callable(self.who) and not (isinstance(self.who, str) and "." in self.who):
            raise InvalidValue(
                f"Review's who is {self.who!r}. Give a permission, such as "
                f"{permissions.DECIDE!r}, or {STARTER!r}, or a function of (user, run)."
            )
        if isinstance(self.editable, str):
            raise InvalidValue(f"Review's editable is one string. Write [{self.editable!r}].")
        if not 0 <= self.careful_below <= 1:
            raise InvalidValue(f"Review's careful_below is {self.careful_below}. Give 0 to 1.")
        self._check_notices()

    def _check_notices(self) -> None:
        if not (isinstance(self.mail, bool | None) or callable(self.mail)):
            raise InvalidValue(
                f"Review's mail is {self.mail!r}. Give True, False, or a function from the run to "
                "the users who may be mailed."
            )
        if self.mail is True and callable(self.who):
            raise InvalidValue(
                "Review's who is a function, so mail=True would have to ask it about every user. "
                "Give mail= a function from the run to the users who may be mailed."
            )
        if not (self.slack is None or callable(self.slack) or is_slack_channel(self.slack)):
            raise InvalidValue(
                f"Review's slack is {self.slack!r}. Give a channel's id, such as 'C0123ABCD', or a "
                "function from the run to one."
            )
        if not isinstance(self.slack_content, bool | None):
            raise InvalidValue(
                f"Review's slack_content is {self.slack_content!r}. Give True or False."
            )

    def wants_mail(self, *, by_default: bool) -> bool:
        """The site's default covers reviews by a permission, and so no customer's confirmation."""
        if self.mail is None:
            return by_default and isinstance(self.who, str) and self.who != STARTER
        return bool(self.mail)

    def shows_content_in_slack(self, *, has_tenant: bool) -> bool:
        """A fixed channel would collect every tenant's content, so that must be asked for."""
        if self.slack_content is None:
            return callable(self.slack) or not has_tenant
        return self.slack_content


def is_slack_channel(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(r"#?[\w.-]{1,80}", value) is not None
