"""What the admin and the command say about an erasure: what goes, what stays, and what is left."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Count

from durable_agent import db
from durable_agent.codec import cipher, columns
from durable_agent.errors import Unreadable
from durable_agent.models import Identifier, Operation, Run, visibility
from durable_agent.retention import site_data
from durable_agent.retention.customers import Family, Request
from durable_agent.retention.erasure import Need
from durable_agent.rules.identifiers import NAMING, normalized
from durable_agent.text import count

MAX_COUNTED = 1_000

ALWAYS_STAYS = (
    "The receipts and the ledger, with providers' ids and the hashes of keys. They still verify.",
    "Labels, the names of tasks and steps, states, times, and who decided what.",
)
OUT_OF_REACH = (
    "Runs that do not name this customer, such as the body of a Celery chord, or a run from "
    "version 0.1.0 that sent them nothing.",
    "What has left: sent mail, providers' records, and Slack's own copies of a message. The "
    "message itself loses its content as soon as a worker gets to it.",
    "Backups, logs, and the results of pruned runs until Celery's backend expires them.",
)
RELATED = (
    "are not about this customer, and are left as they are. Each started one of the customer's "
    "runs, was started by one, or shared a business key with one, so it may hold the same values."
)

_BECAUSE = {
    Need.UNFINISHED: "It has not ended. Wait for it, or cancel it.",
    Need.UNREPORTED: "Its end is not reported to Celery yet. A worker does that.",
    Need.UNRESOLVED: "An operation is in flight, unknown or disputed. Resolve that first.",
    Need.SHARED: "An unfinished run shares one of its business keys. Wait for that, or cancel it.",
    Need.HIDDEN: "Its parent or a child is not among the runs that this erasure may touch.",
    Need.UNREACHED: "The erasure did not get to it, or it came later. Erase again.",
}
_CHILD_IS_UNFINISHED = "A child of it has not ended. Wait for that, or cancel it."


class Row(NamedTuple):
    run: Run
    children: int
    #: Whom and what else the family concerns.
    others: list[str]
    need: Need
    because: str
    #: The other run, or the operation, that a person has to see to.
    cause: Run | Operation | None


def rows(request: Request, families: Sequence[Family]) -> Iterator[Row]:
    for some in db.chunks(families):
        runs = Run.objects.only("chain", "given_title", "state", "created_at")
        tops = runs.in_bulk([family.top for family in some])
        reached = request.reached([one.obstacle.cause for one in some if one.obstacle])
        others = _others_by_family(request, some)
        for family in some:
            if run := tops.get(family.top):  # Unless it was pruned meanwhile.
                cause = _cause(family, reached)
                is_child = family.need == Need.UNFINISHED and cause
                because = _CHILD_IS_UNFINISHED if is_child else _BECAUSE[family.need]
                children = len(family.members) - 1
                yield Row(run, children, others[family.top], family.need, because, cause)


def _cause(family: Family, reached: set[UUID]) -> Run | Operation | None:
    if family.obstacle is None or (pk := family.obstacle.cause) == family.top:
        return None
    if family.need == Need.UNRESOLVED:
        return Operation(pk=pk)
    return Run(pk=pk) if pk in reached else None


def _others_by_family(request: Request, families: Sequence[Family]) -> dict[UUID, list[str]]:
    top_of = {pk: family.top for family in families for pk in family.members}
    asked = {normalized(text) for text in request.about}
    found: dict[UUID, dict[str, str]] = defaultdict(dict)
    for run_id, text in _identifiers(list(top_of)):
        if (key := normalized(text)) not in asked:
            found[top_of[run_id]].setdefault(key, text)
    return defaultdict(list, {top: list(texts.values()) for top, texts in found.items()})


def _identifiers(run_ids: Sequence[UUID]) -> Iterator[tuple[UUID, str]]:
    """Those that this process can read."""
    for ids in db.chunks(run_ids):
        found = Identifier.objects.filter(run__in=ids, kind__in=NAMING)
        for run_id, text in found.order_by("pk").values_list("run", "text"):
            if not isinstance(text, columns.Locked):
                yield run_id, text


def identifiers_of(run_ids: Sequence[UUID]) -> list[str]:
    return list({normalized(text): text for _, text in _identifiers(run_ids)}.values())


def leads(request: Request, members: Sequence[UUID]) -> dict[str, int]:
    """The other identifiers of these runs that further runs have too, with the number of those.

    Only a person knows whether one is the same customer's, as their ticket's number is, or
    somebody else's. So they are offered, and never followed.
    """
    own = set(_identifiers(members))
    texts = {normalized(text): text for _, text in sorted(own)}
    for text in request.about:
        texts.pop(normalized(text), None)
    further: Counter[str] = Counter()
    keys = ["", *cipher.key_ids()]
    for some in db.chunks(list(texts)):
        by_digest = {cipher.digest(one, key): one for one in some for key in keys}
        found = Identifier.objects.naming(some).filter(run__in=request.in_reach().values("pk"))
        for digest, runs in found.values_list("digest").annotate(Count("run", distinct=True)):
            further[by_digest[digest]] += runs
    further.subtract(key for _, key in {(run_id, normalized(text)) for run_id, text in own})
    return {texts[key]: runs for key, runs in sorted((+further).items())}


def about_the_site(request: Request, *, is_complete: bool | None) -> str:
    """What becomes of the site's own tables. `is_complete` is None before the erasure."""
    if not site_data.is_heard():
        return (
            "The site's own tables are not cleared: no receiver is connected to the signal "
            "`erasing`."
        )
    if request.limits() is None:
        return (
            "The site clears only its own rows of each run that goes. No labels say which of its "
            "other rows are yours to erase, so somebody who sees every run must erase those."
        )
    if is_complete is None:
        return (
            "The site clears its own rows of each run that goes, and the rest of the customer's "
            "once no run about them stays."
        )
    if is_complete:
        return "The site has cleared its own rows of the customer."
    return "The site still has its own rows of the customer, until an erasure leaves no run."


class Siblings(NamedTuple):
    """What erasing single runs leaves: the other runs that share an identifier with them."""

    about: list[str]
    #: Up to `MAX_COUNTED` of them, the oldest first.
    run_ids: list[UUID]

    @classmethod
    def of(cls, run_ids: Sequence[UUID], user: Any) -> "Siblings":
        """Ask before the runs are erased, since their identifiers go with them."""
        members = set(Run.objects.family(run_ids))
        visible = visibility.runs(user)
        seen = [
            pk
            for ids in db.chunks(list(members))
            for pk in visible.filter(pk__in=ids).values_list("pk", flat=True)
        ]
        about, found = identifiers_of(seen), set[UUID]()
        try:
            for some in db.chunks(about):
                runs = visible.about(some).values_list("pk", flat=True)  # type: ignore[attr-defined]
                found.update(runs[: MAX_COUNTED + len(members)])
        except Unreadable:  # A missing key must not keep a run from being erased.
            found = set()
        return cls(about, sorted(found - members)[:MAX_COUNTED])

    @property
    def sentence(self) -> str:
        """Empty if there are none."""
        if not (number := len(self.run_ids)):
            return ""
        many = f"{'At least ' if number == MAX_COUNTED else ''}{count(number, 'other run')}"
        are, keep = ("is", "keeps") if number == 1 else ("are", "keep")
        return f"{many} {are} about the same customer, and {keep} that customer's data."
