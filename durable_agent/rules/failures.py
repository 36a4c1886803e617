"""The error table: what an exception means, and how it is stored."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Self, TypeAlias

import pydantic
from celery.exceptions import Ignore, TaskRevokedError
from django.core.exceptions import ValidationError
from pydantic_core import PydanticCustomError

from durable_agent import codec
from durable_agent.errors import (
    DurableError,
    InvalidValue,
    KeyConflict,
    NotSent,
    Refused,
    Rejected,
    Stale,
    Unavailable,
)
from durable_agent.rules.states import Kind, Outcome, RunState
from durable_agent.text import storable

Classifier: TypeAlias = Callable[[BaseException], Any]

_NEEDS_A_FIX = (
    AssertionError,
    AttributeError,
    IndexError,
    KeyError,
    NameError,
    NotImplementedError,
    TypeError,
    ValidationError,
    pydantic.ValidationError,
    DurableError,
    Ignore,
)


def may_pass(error: BaseException) -> bool:
    """Whether a `StepTask` that raised this is worth another try."""
    return isinstance(error, NotSent) or not isinstance(error, _NEEDS_A_FIX)


def outcome_of(error: BaseException, classify: Classifier | None, call: Kind) -> Outcome:
    """What an error of a paid call or a send proves. Without proof, the outcome is unknown."""
    finding: Any = error
    if classify and not isinstance(error, NotSent | Refused):
        with suppress(Exception):
            finding = classify(error)
    kind = finding if isinstance(finding, type) else type(finding)
    if issubclass(kind, Unavailable) and call == Kind.SEND:
        return Outcome.UNKNOWN
    if issubclass(kind, NotSent):
        return Outcome.NOT_SENT
    if issubclass(kind, KeyConflict):
        return Outcome.KEY_CONFLICT
    return Outcome.REFUSED if issubclass(kind, Refused) else Outcome.UNKNOWN


@dataclass(frozen=True)
class Failure:
    """An exception as it is stored."""

    module: str
    name: str
    message: str
    args: codec.Tree
    traceback: str
    attributes: codec.Tree
    bases: list[list[str]]  # Each one's module and name, for a process that lacks the class.
    ends: str  # The state of a run that does not catch it.

    @classmethod
    def of(cls, error: BaseException) -> Self:
        message, kind = storable(str(error)), type(error)
        args = _small(error.args)
        if isinstance(error, pydantic.ValidationError):
            findings = error.errors(include_url=False, include_context=False, include_input=False)
            args = _small([error.title, findings[:20]])
        public = {name: _small(value) for name, value in vars(error).items() if name[0] != "_"}
        trace = "".join(traceback.format_exception(error)) if error.__traceback__ else ""
        return cls(
            module=kind.__module__,
            name=kind.__qualname__,
            message=message,
            args=[message] if args is _TOO_MUCH else args,
            traceback=storable(trace[-9_000:]),
            attributes={name: tree for name, tree in public.items() if tree is not _TOO_MUCH},
            bases=[[base.__module__, base.__qualname__] for base in kind.__mro__[1:-2]],
            ends=_ends(error),
        )

    @classmethod
    def loads(cls, text: str) -> Self:
        return cls(**codec.loads(text))

    def dumps(self) -> str:
        return codec.canonical(asdict(self))

    def revive(self) -> Exception:
        """Of the original class, so that `except` matches, with what could be stored of it."""
        args = tuple(codec.decode(self.args))
        kind = _loaded_class(self.module, self.name) or self._namesake(self.bases)
        if kind is pydantic.ValidationError and len(args) == 2:
            return _validation_error(*args)
        ways: list[Callable[[], Exception]] = [
            lambda: kind(*args),
            lambda: kind.__new__(kind),
            lambda: self._namesake([b for b in self.bases if b[0] == "builtins"])(),
        ]
        for build in ways:
            with suppress(Exception):
                error = build()
                error.args = args
                vars(error).update({k: codec.decode(v) for k, v in self.attributes.items()})
                str(error)  # Some need attributes that could not be stored.
                return error
        return self._namesake([])(self.message)

    def _namesake(self, bases: list[list[str]]) -> type[Exception]:
        base = next(filter(None, (_loaded_class(*names) for names in bases)), Exception)
        return type(self.name, (base,), {"__module__": self.module, "_namesake": True})

    def __str__(self) -> str:
        return f"{self.name}: {self.message}" if self.message else self.name


_TOO_MUCH = object()


def _small(value: Any) -> codec.Tree:
    with suppress(InvalidValue):
        if len(codec.canonical(tree := codec.encode(value))) <= 10_000:
            return tree
    return _TOO_MUCH


def _loaded_class(module: str, name: str) -> type[Exception] | None:
    """Found among the classes that are loaded, so nothing that is stored can cause an import."""
    unseen = [Exception]
    while unseen:
        kind = unseen.pop()
        if (kind.__module__, kind.__qualname__) == (module, name):
            return kind
        unseen += [one for one in type.__subclasses__(kind) if "_namesake" not in vars(one)]
    return None


def _validation_error(title: str, findings: list[dict[str, Any]]) -> Exception:
    """pydantic's error can only be built from its findings."""
    lines: list[Any] = [
        {
            "type": PydanticCustomError(one["type"], one["msg"]),
            "loc": tuple(one["loc"]),
            "input": None,
        }
        for one in findings
    ]
    return pydantic.ValidationError.from_exception_data(title, lines, hide_input=True)


def _ends(error: BaseException) -> RunState:
    if isinstance(error, Rejected):
        return RunState.REJECTED
    if isinstance(error, Stale | Ignore | TaskRevokedError):
        return RunState.CANCELLED
    return RunState.FAILED
