"""The runs of one `start`: all are checked before any starts, and all start or none."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

from celery import chain, signature
from celery.canvas import Signature
from django.core.management.base import CommandError

from durable_agent import api, db
from durable_agent.bulk.findings import Findings
from durable_agent.bulk.records import (
    NO_INPUT,
    FieldTemplate,
    Record,
    Shape,
    until_unreadable,
)
from durable_agent.celery import canvas
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.reports.documents import Document
from durable_agent.rules.identifiers import Description
from durable_agent.runs import starting


class _Checked(NamedTuple):
    line: int
    args: tuple[Any, ...]
    key: str | None
    description: Description


class Templates(NamedTuple):
    """What each run takes from its record's fields."""

    key: FieldTemplate | None
    title: FieldTemplate | None
    about: Sequence[FieldTemplate]

    @property
    def fields(self) -> list[str]:
        given = filter(None, [self.key, self.title, *self.about])
        return list(dict.fromkeys(name for one in given for name in one.fields))

    def description(self, record: Mapping[str, Any]) -> Description:
        about = filter(None, (one.fill(record) for one in self.about))
        return Description.of(self.title and self.title.fill(record), about)


class Batch:
    def __init__(
        self, tasks: Sequence[str], shape: Shape, templates: Templates, source: str | None
    ) -> None:
        self.tasks, self.shape, self.templates, self.source = tasks, shape, templates, source
        self._checked: list[_Checked] = []
        self._first_with_key: dict[str, tuple[int, str]] = {}
        self._findings = Findings()

    def __len__(self) -> int:
        return len(self._checked)

    def check(self, records: Iterable[Record], advance: Callable[[int], None]) -> None:
        for record in until_unreadable(records, self._findings):
            try:
                self._checked.append(self._check(record))
            except Exception as error:  # A validator of the task's may raise anything.
                self._findings.note(record.line, error)
            advance(1)
        self._raise_findings()

    def start(self, advance: Callable[[int], None], **options: Any) -> list[Document]:
        """`options` are those of `api.start`, for every run."""
        started = []
        with db.transaction():
            for line, args, key, description in self._checked:
                # A run that the key had already keeps the result id that it began with.
                result_id = str(uuid4())
                try:
                    run = api.start(
                        self._chain(args).set(task_id=result_id),
                        key=key,
                        **description._asdict(),
                        **options,
                    )
                except Conflict as error:
                    self._findings.note(line, error)
                else:
                    is_new = run.result_id == result_id
                    started.append({"id": str(run.id), "key": key, "line": line, "new": is_new})
                advance(1)
            self._raise_findings()
        return started

    def _check(self, record: Record) -> _Checked:
        if record.problem:
            raise InvalidValue(record.problem)
        args = () if record.value is NO_INPUT else (self.shape.argument(record.value),)
        plan = canvas.from_signature(self._chain(args))
        plan.dumps()  # The size limit is on the text that is stored.
        starting.check(plan)
        named = self.shape.named(record.value) if self.templates.fields else {}
        # An empty cell has left its optional field out of the record.
        description = self.templates.description({**dict.fromkeys(self.shape.fields), **named})
        if self.templates.key is None:
            return _Checked(record.line, args, None, description)
        key = self.templates.key.fill(named)
        line, work = self._first_with_key.setdefault(key, (record.line, plan.input_hash))
        if work != plan.input_hash:
            raise Conflict(
                f"The key {key!r} is also that of line {line}, which has other content. "
                "Remove one of them, or put a field in --key that tells them apart."
            )
        return _Checked(record.line, args, key, description)

    def _chain(self, args: tuple[Any, ...]) -> Signature:
        first, *rest = self.tasks
        return chain(signature(first, args), *map(signature, rest))

    def _raise_findings(self) -> None:
        if not self._findings:
            return
        if self.source is None:
            raise CommandError(self._findings.first)
        raise CommandError(str(self._findings.error("Nothing was started", self.source)))
