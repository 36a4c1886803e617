"""The runs of one `start`: all are checked before any starts, and all start or none."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

from celery import chain, signature
from celery.canvas import Signature
from django.core.management.base import CommandError

from durable_agent import api, db
from durable_agent.bulk.findings import Findings
from durable_agent.bulk.records import NO_INPUT, BadFile, KeyTemplate, Record, Shape
from durable_agent.celery import canvas
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.reports.documents import Document
from durable_agent.runs import starting


class _Checked(NamedTuple):
    line: int
    args: tuple[Any, ...]
    key: str | None


class Batch:
    def __init__(
        self, tasks: Sequence[str], shape: Shape, template: KeyTemplate | None, source: str | None
    ) -> None:
        self.tasks, self.shape, self.template, self.source = tasks, shape, template, source
        self._checked: list[_Checked] = []
        self._first_with_key: dict[str, tuple[int, str]] = {}
        self._findings = Findings()

    def __len__(self) -> int:
        return len(self._checked)

    def check(self, records: Iterable[Record], advance: Callable[[int], None]) -> None:
        try:
            for record in records:
                try:
                    self._checked.append(self._check(record))
                except Exception as error:  # A validator of the task's may raise anything.
                    self._findings.note(record.line, error)
                advance(1)
        except BadFile as error:
            self._findings.note(error.line, error)
        self._raise_findings()

    def start(self, advance: Callable[[int], None], **options: Any) -> list[Document]:
        """`options` are those of `api.start`, for every run."""
        started = []
        with db.transaction():
            for line, args, key in self._checked:
                # A run that the key had already keeps the result id that it began with.
                result_id = str(uuid4())
                try:
                    run = api.start(self._chain(args).set(task_id=result_id), key=key, **options)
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
        if self.template is None:
            return _Checked(record.line, args, None)
        key = self.template.fill(self.shape.named(record.value))
        line, work = self._first_with_key.setdefault(key, (record.line, plan.input_hash))
        if work != plan.input_hash:
            raise Conflict(
                f"The key {key!r} is also that of line {line}, which has other content. "
                "Remove one of them, or put a field in --key that tells them apart."
            )
        return _Checked(record.line, args, key)

    def _chain(self, args: tuple[Any, ...]) -> Signature:
        first, *rest = self.tasks
        return chain(signature(first, args), *map(signature, rest))

    def _raise_findings(self) -> None:
        if not self._findings:
            return
        if self.source is None:
            raise CommandError(self._findings.first)
        raise CommandError(str(self._findings.error("Nothing was started", self.source)))
