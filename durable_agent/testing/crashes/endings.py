"""How a round ended, as named facts that can be compared with another round's."""

from collections import Counter
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from celery.result import AsyncResult
from django.apps import apps
from django.db.models import DateField, DurationField, TimeField

from durable_agent.models import Run
from durable_agent.steps.spec import find_spec
from durable_agent.testing import commits
from durable_agent.testing.crashes.points import Round

_LONGEST = 300


@dataclass(frozen=True)
class Ending:
    facts: dict[str, Any]
    columns: dict[str, Counter[str]]  # Of the project's own tables.
    details: list[str]  # Why runs did not complete. They hold times, so they are not compared.

    def differences(self, expected: "Ending") -> Iterator[str]:
        for name in {**expected.facts, **self.facts}:
            if (found := self.facts.get(name)) != (wanted := expected.facts.get(name)):
                yield f"{name}: {_short(found)}, not {_short(wanted)}"
        for name, values in expected.columns.items():
            if (column := self.columns[name]) != values:
                more, less = list((column - values).elements()), list((values - column).elements())
                yield f"{name}: has {_listed(more)} in place of {_listed(less)}"

    def steady_with(self, other: "Ending") -> "Ending":
        """Without the columns that differ anyway, as those with ids and tokens do."""
        columns = {name: one for name, one in self.columns.items() if one == other.columns[name]}
        return Ending(self.facts, columns, self.details)


def read(played: Round, returned: Any, effects: Callable[[], Any] | None) -> Ending:
    runs = list(Run.objects.filter(parent=None).order_by("chain", "pk"))
    facts: dict[str, Any] = {
        "the runs": [_standing(run) for run in runs],
        "the result": [run.result for run in runs] if returned is None else _plain(returned),
    }
    facts["the operations that took effect"] = {
        task: len(times) for task, times in played.applied().items()
    }
    if effects:
        facts["effects()"] = deepcopy(effects())
    columns: dict[str, Counter[str]] = {}
    for table, names, rows in _tables():
        facts[f"rows in {table}"] = len(rows)
        for index, name in enumerate(names):
            columns[f"{table}.{name}"] = Counter(repr(row[index]) for row in rows)
    stopped = Run.objects.exclude(detail="").order_by("pk")
    return Ending(facts, columns, list(stopped.values_list("detail", flat=True)[:5]))


def doubled(played: Round) -> Iterator[str]:
    """Operations that took effect more often than their task's contract allows."""
    for task, times in played.applied().items():
        spec, most = find_spec(task), max(times.values())
        if spec and not spec.provider_key and most > 1 + spec.repeat_unknown:
            cause = "its lookup answered Absent() for a call that was made" if spec.lookup else ""
            yield f"{task} took effect {most} times: {cause or 'no contract allows that'}"


def _standing(run: Run) -> str:
    why = run.reason or (run.error.name if run.error else "")
    return f"{run.chain} {run.state}" + (f" ({why})" if why else "")


def _plain(value: Any) -> Any:
    """A run stands for its result."""
    if isinstance(value, Run):
        return Run.objects.get(pk=value.pk).result
    if isinstance(value, AsyncResult):
        return value.result if value.successful() else value.state
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return deepcopy(value)


def _tables() -> Iterator[tuple[str, list[str], list[tuple[Any, ...]]]]:
    for connection in commits.usable():
        existing = connection.introspection.table_names()
        where = "" if connection.alias == "default" else f"{connection.alias}:"
        for model in apps.get_models(include_auto_created=True):
            meta = model._meta
            if meta.app_label == "durable_agent" or meta.proxy or meta.db_table not in existing:
                continue
            timeless = [
                field.attname
                for field in meta.concrete_fields
                if not isinstance(field, DateField | DurationField | TimeField)
            ]
            rows = model._base_manager.using(connection.alias).values_list(*timeless)
            yield where + meta.label, timeless, list(rows)


def _short(value: Any) -> str:
    return _cut(repr(value))


def _listed(values: list[str]) -> str:
    return _cut(", ".join(values)) or "nothing"


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
