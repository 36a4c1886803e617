"""Whom a paid call or a send concerns, as its `about=` option says."""

from collections.abc import Mapping, Sequence
from uuid import UUID

from durable_agent.codec import Tree
from durable_agent.models import Identifier
from durable_agent.rules.identifiers import IdentifierKind, texts_of
from durable_agent.steps.spec import StepSpec
from durable_agent.store.loaded import LoadedRun


def of(spec: StepSpec, arguments: Mapping[str, Tree]) -> tuple[str, ...]:
    about = spec.about and spec.ask(spec.about, arguments)
    return () if about is None else texts_of(about)


def add(operation_id: UUID, recipients: Sequence[str], run: LoadedRun) -> None:
    for text in recipients:
        run.add(Identifier.of(run.id, IdentifierKind.RECIPIENT, text, operation_id))


def replace(operation_id: UUID, recipients: Sequence[str], run: LoadedRun) -> None:
    """Set the recipients after an edit. The old ones stay findable: an old approval names them."""
    run.require_lock()
    own = Identifier.objects.filter(run=run.id, operation_id=operation_id)
    own.update(kind=IdentifierKind.FORMER)
    add(operation_id, recipients, run)
