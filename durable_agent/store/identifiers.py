"""Writing a run's title and whom it concerns, together with the run or under its lock."""

from collections.abc import Iterable, Sequence
from uuid import UUID

from durable_agent.models import Identifier, Run
from durable_agent.models.identifiers import IdentifierQuerySet
from durable_agent.rules.identifiers import MAX_LENGTH, Description, IdentifierKind, normalized
from durable_agent.store import commit
from durable_agent.store.loaded import LoadedRun, locked
from durable_agent.text import storable


def passed_on_by(origin: Run | None) -> list[Identifier]:
    """What a run that stems from this one is about, besides what its own start says.

    It gets copies, because it must still be found when its origin has been erased or pruned.
    """
    if origin is None or not origin.has_about:
        return []
    return list(_about(origin.id).order_by("pk"))


def for_new_run(run: Run, given: Description, inherited: Sequence[Identifier]) -> list[Identifier]:
    """Set the columns of a run that is yet to be inserted, and return the rows that go with it."""
    rows = [Identifier.of(run.id, IdentifierKind.ABOUT, text) for text in given.about]
    own = set(map(normalized, given.about))
    rows += [one.copy_for(run.id) for one in inherited if normalized(one.text) not in own]
    run.has_about, run.given_title = bool(rows), given.title
    return rows + _title_rows(run.id, given.title)


def insert(rows: Sequence[Identifier]) -> None:
    if rows:
        commit.insert(rows)


def amend(run_id: UUID, given: Description) -> None:
    """Add to what a stored run is about, and replace its title. An erased run gets neither."""
    if not _missing(Run.objects.only("given_title", "erased_at").get(pk=run_id), given):
        # Nothing is new. Spare the lock, which would last as long as the caller's transaction.
        return
    with locked(run_id) as run:
        rows = _missing(run.row, given)
        kinds = {row.kind for row in rows}
        if IdentifierKind.TITLE in kinds:
            Identifier.objects.filter(run=run_id, kind=IdentifierKind.TITLE).delete()
            run.change(run.row, given_title=given.title)
        if IdentifierKind.ABOUT in kinds:
            run.change(run.row, has_about=True)
        insert(rows)


def add_provider_ids(run: LoadedRun, operation_id: UUID, ids: Iterable[str]) -> None:
    """Make an effect findable by these ids. They are not evidence, so no receipt has them."""
    for text in () if run.row.erased_at else ids:
        fitted = storable(text, MAX_LENGTH)
        run.add(Identifier.of(run.id, IdentifierKind.PROVIDER_ID, fitted, operation_id))


def _missing(run: Run, given: Description) -> list[Identifier]:
    if run.erased_at:
        return []
    has = {normalized(one.text) for one in _about(run.id)} if given.about else set()
    new = [text for text in given.about if normalized(text) not in has]
    rows = [Identifier.of(run.id, IdentifierKind.ABOUT, text) for text in new]
    return rows + (_title_rows(run.id, given.title) if given.title != run.given_title else [])


def _title_rows(run_id: UUID, title: str) -> list[Identifier]:
    return [Identifier.of(run_id, IdentifierKind.TITLE, title)] if title else []


def _about(run_id: UUID) -> IdentifierQuerySet:
    return Identifier.objects.filter(run=run_id, kind=IdentifierKind.ABOUT)
