"""Erasing a customer: every run that is about them, and then the site's own rows.

Nothing is kept about an erasure that is under way. A run is found by its identifiers, and those
are the last thing that it loses. So whatever stops an erasure, the same request finishes it.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, cast
from uuid import UUID

from django.core.exceptions import PermissionDenied

from durable_agent import access, conf, db, tenants
from durable_agent.errors import Conflict, DurableError, InvalidValue
from durable_agent.models import Operation, Run, Step, paging, visibility
from durable_agent.models import labels as run_labels
from durable_agent.models.querysets import RunQuerySet
from durable_agent.retention import erasure, reindexing, removal, site_data
from durable_agent.retention.erasure import Need, Obstacle
from durable_agent.rules import permissions
from durable_agent.rules.identifiers import About, normalized, texts_of
from durable_agent.rules.people import Person
from durable_agent.runs import drafts
from durable_agent.steps import context
from durable_agent.store import activity

PAGE = 500
MAX_RELATED = 10


def why_not(user: Any) -> str | None:
    """Return why this user may not erase a customer, or None.

    They need `view_payload` too, because the result shows who is a customer, and whom else their
    runs concern.
    """
    needed = (permissions.ERASE, permissions.VIEW_PAYLOAD)
    return next(filter(None, (access.why_not(user, one) for one in needed)), None)


@dataclass(frozen=True)
class Request:
    """Whose data is to go, who asks for that, and the labels to which it is limited."""

    about: tuple[str, ...] = field(repr=False)
    user: Any
    labels: Mapping[str, Any]

    @classmethod
    def of(cls, about: About, user: Any = None, labels: Mapping[str, Any] | None = None) -> Self:
        if reason := why_not(user):
            raise PermissionDenied(f"{user} may not erase a customer: {reason}")
        if not (texts := texts_of(about)):
            raise InvalidValue("No customer is named. Give an address or a ticket number.")
        if reason := reindexing.why_incomplete(user):
            raise Conflict(f"No customer can be erased yet. {reason}")
        return cls(texts, user, {**(_tenant_here() if user is None else {}), **(labels or {})})

    @property
    def person(self) -> Person | None:
        return None if self.user is None else Person.of(self.user)

    def limits(self) -> dict[str, Any] | None:
        """The labels to which the site's receivers must keep: those asked for, and the user's.

        None if labels cannot say which rows this user may delete. The receivers are then not told
        whom to forget, since anybody can type an address, and two tenants may share a customer.
        """
        own = visibility.as_labels(self.user)
        if own is None or any(str(self.labels.get(k, v)) != str(v) for k, v in own.items()):
            return None
        return {**self.labels, **own}

    def in_reach(self) -> RunQuerySet:
        """Return the runs that this request may touch. No other is changed, listed or counted."""
        labelled = (run_labels.has(name, str(value)) for name, value in self.labels.items())
        return cast(RunQuerySet, visibility.runs(self.user).filter(*labelled))

    def reached(self, run_ids: Sequence[UUID]) -> set[UUID]:
        found = (self.in_reach().filter(pk__in=ids) for ids in db.chunks(run_ids))
        return {pk for runs in found for pk in runs.values_list("pk", flat=True)}


def _tenant_here() -> dict[str, Any]:
    """Return the labels of the tenant whose step or schema this code runs in.

    With no user every run is visible, so these keep one tenant's erasure from reaching another's
    runs.
    """
    step = context.active()
    of_step = drafts.heritage(step.run_id).labels if step else {}
    naming = (conf.TENANT_LABEL(), tenants.SCHEMA_LABEL)
    return {name: of_step[name] for name in naming if name in of_step} | tenants.labels_here()


class Family(NamedTuple):
    """A run and its descendants, parents first. They go together, or stay together."""

    members: list[UUID]
    obstacle: Obstacle | None

    @property
    def top(self) -> UUID:
        return self.members[0]

    @property
    def need(self) -> Need:
        """Why it is still there after an erasure."""
        return self.obstacle.need if self.obstacle else Need.UNREACHED


@dataclass
class Survey:
    """What an erasure would do now."""

    going: list[Family] = field(default_factory=list)
    staying: list[Family] = field(default_factory=list)
    #: Whether it stopped at its limit, with more runs to come.
    is_cut: bool = False

    @property
    def families(self) -> list[Family]:
        return [*self.staying, *self.going]

    @property
    def members(self) -> list[UUID]:
        return members_of(self.families)


@dataclass(frozen=True)
class Erasure:
    """What `erase_about` did or, in a dry run, would do."""

    erased: list[UUID]
    """The ids of the runs, children included."""

    kept: dict[UUID, Need]
    """Why each of the other runs about the customer stays, by its id. Its children stay with it."""

    related: list[UUID]
    """Some of the runs that are not about the customer, but may hold the same values."""

    is_complete: bool
    """Whether no run about the customer is left, and every receiver of `erasing` has returned."""


class Outcome(NamedTuple):
    erased: list[UUID]
    is_complete: bool
    #: What a receiver, the result backend or the storage raised, which stopped the erasure.
    failure: DurableError | None = None


def members_of(families: Sequence[Family]) -> list[UUID]:
    return [pk for family in families for pk in family.members]


# Looking


def survey(request: Request, limit: int | None = None, ignored: Collection[UUID] = ()) -> Survey:
    """Find what an erasure would do, without locking. It stops at `limit` erasable families."""
    found = Survey()
    for family in _families(request, set(ignored)):
        if len(found.going) == limit:
            found.is_cut = True
            break
        (found.staying if family.obstacle else found.going).append(family)
    return found


def _families(request: Request, seen: set[UUID]) -> Iterator[Family]:
    for page in paging.pk_batches(request.in_reach().about(request.about), PAGE):
        top_of = Run.objects.family(_tops([pk for pk in page if pk not in seen]))
        seen.update(top_of)
        yield from _with_obstacles(request, top_of)


def _tops(run_ids: Sequence[UUID]) -> list[UUID]:
    """Return the runs' topmost ancestors, where erasing starts: parents hold children's values."""
    tops: set[UUID] = set()
    while run_ids:
        parents = dict(Run.objects.filter(pk__in=run_ids).values_list("pk", "parent_id"))
        tops.update(pk for pk, parent in parents.items() if parent is None)
        run_ids = list({parent for parent in parents.values() if parent})
    return sorted(tops)


def _with_obstacles(request: Request, top_of: Mapping[UUID, UUID]) -> Iterator[Family]:
    """Group the runs into families, each with the reason why it cannot be erased, if any.

    A family that is partly out of the request's reach stays, and lists only the members within
    reach.
    """
    reached = request.reached(list(top_of))
    members: dict[UUID, list[UUID]] = {}
    for pk, top in top_of.items():
        if pk in reached:
            members.setdefault(top, []).append(pk)
    hidden = {top for pk, top in top_of.items() if pk not in reached}
    obstacles: dict[UUID, Obstacle] = {}
    for obstacle in erasure.obstacles(list(reached)):
        obstacles.setdefault(top_of[obstacle.member], obstacle)
    for top, own in members.items():
        if top in hidden:
            obstacles[top] = Obstacle(Need.HIDDEN, own[0], own[0])
        yield Family(own, obstacles.get(top))


def related(request: Request, members: Sequence[UUID]) -> list[UUID]:
    """Some runs that exchanged values with these, by a start or a business key, and are not erased.

    They are named and left alone. A nightly run may have started one for each customer, and a
    result may be shared by everybody's runs, so to follow these ties could erase the whole site.
    """
    tied: set[UUID | None] = set()
    for ids in db.chunks(members):
        own = Operation.objects.filter(run__in=ids, key_hash__gt="")
        sharing = Step.objects.filter(operation__in=own).exclude(run__in=ids).order_by()
        holding = Operation.objects.filter(steps__run__in=ids).exclude(run__in=ids).order_by()
        tied.update(
            Run.objects.filter(pk__in=ids).values_list("origin_id", flat=True),
            Run.objects.filter(origin_id__in=ids).values_list("pk", flat=True),
            sharing.values_list("run", flat=True)[:PAGE],
            holding.values_list("run", flat=True),
        )
    found: list[UUID] = []
    for ids in db.chunks(sorted(filter(None, tied - set(members)))):
        others = request.in_reach().filter(pk__in=ids, erased_at=None).order_by("pk")
        # A survey with a limit leaves out some of the customer's own runs.
        theirs = set(others.about(request.about).values_list("pk", flat=True))
        found += [pk for pk in others.values_list("pk", flat=True) if pk not in theirs]
        if len(found) >= MAX_RELATED:
            break
    return found[:MAX_RELATED]


# Erasing


def carry_out(request: Request, families: Iterable[Family]) -> Outcome:
    """Erase these, each in its own transaction. If no other is left, the site's rows go too.

    The site is not told whom to forget while a run about them stays, since an unfinished one may
    need their rows, or write more.
    """
    erased: list[UUID] = []
    try:
        for family in families:
            # A run may have been resumed or pruned since the survey. The next survey reports that.
            with suppress(Conflict, Run.DoesNotExist):
                erased += removal.erase(family.top, request.user, request.labels)
        is_complete = _clear_the_site(request, erased)
    except DurableError as failure:
        return Outcome(erased, False, failure)
    return Outcome(erased, is_complete)


def _clear_the_site(request: Request, erased: Collection[UUID]) -> bool:
    """Have the site's receivers forget the customer, if no run about them is left.

    It returns whether that was done. If a new run about the customer starts meanwhile, the
    receivers' work is rolled back, since that run may need the rows.
    """

    def require_none_left() -> None:
        # In a caller's transaction, an erased run that has files is found until the commit.
        if next(_families(request, set(erased)), None):
            raise _RunsAreLeft

    try:
        with db.transaction():
            require_none_left()
            if (limits := request.limits()) is not None:
                site_data.clear_customer(_for_receivers(request.about), request.user, limits)
            elif site_data.is_heard():
                return False
            require_none_left()
            activity.record("erase_about", request.person, None)
    except _RunsAreLeft:
        return False
    return True


class _RunsAreLeft(Exception):
    pass


def _for_receivers(about: Sequence[str]) -> tuple[str, ...]:
    """Return the identifiers as a site's tables are likely to hold them.

    Each stays as typed, unless normalizing changes more than its case, as for `Ann <ann@x.com>`.
    """
    return tuple(one if normalized(one) == one.casefold() else normalized(one) for one in about)


def erase(request: Request, *, dry_run: bool) -> Erasure:
    found = survey(request)
    tied = related(request, found.members)
    if dry_run:
        return Erasure(members_of(found.going), _kept(found.staying), tied, is_complete=False)
    erased, is_complete, failure = carry_out(request, found.going)
    if failure:
        raise failure
    return Erasure(erased, _kept(survey(request, ignored=erased).families), tied, is_complete)


def _kept(families: Sequence[Family]) -> dict[UUID, Need]:
    return {family.top: family.need for family in families}
