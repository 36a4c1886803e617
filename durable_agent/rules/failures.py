"""The error table: what an exception means, and how it is stored."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from types import MemberDescriptorType
from typing import Any, Self, TypeAlias

import pydantic
from celery.exceptions import Ignore, TaskRevokedError
from django.core.exceptions import ValidationError
from pydantic_core import PydanticCustomError

from durable_agent import codec
from durable_agent.codec.restoring import restore_loaded
from durable_agent.codec.trees import noted, split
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


_MAX_PART_BYTES = 10_000  # Of one argument or attribute.
_MAX_PARAM_LENGTH = 500  # Of the text that stands for a parameter of a `ValidationError`.
_MAX_HELD_BYTES, _MAX_HELD_DEPTH = 1_000_000, 12  # Of the errors that an error holds.
_MAX_MEMBERS = 100  # Past these, a group keeps only the first member of each class.


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The errors in a group, however it is nested, or else the error itself."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from leaves(member)
    else:
        yield error


def may_pass(error: BaseException) -> bool:
    """Whether a `StepTask` that raised this is worth another try. A bug never is."""
    return all(isinstance(e, NotSent) or not isinstance(e, _NEEDS_A_FIX) for e in leaves(error))


def outcome_of(error: BaseException, classify: Classifier | None, call: Kind) -> Outcome:
    """What an error of a paid call or a send proves. Without proof, the outcome is unknown.

    A group is not looked into. A `TaskGroup` reports neither the tasks that succeeded nor those
    that it cancelled halfway, so even a group of one `NotSent` leaves open that the call was made.
    """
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
    """An exception as it is stored.

    Attributes:
        name: The name of its class.
        module: The module of its class.
        message: The exception as text.
        traceback: Its traceback as text.
    """

    module: str
    name: str
    message: str
    args: codec.Tree
    traceback: str
    attributes: codec.Tree
    bases: list[list[str]]  # Each one's module and name, for a process that lacks the class.
    ends: str  # The state of a run that does not catch it.
    held: list[dict[str, Any]] = field(default_factory=list)  # The failures that its trees name.
    cause: codec.Tree = None
    left_out: dict[str, str] = field(default_factory=dict)  # Attributes, with their classes' names.

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        trace = "".join(traceback.format_exception(error)) if error.__traceback__ else ""
        return _Recorder().failure(error, storable(trace[-9_000:]))

    @classmethod
    def loads(cls, text: str) -> Self:
        return cls(**codec.loads(text))

    def is_a(self, kind: type[Exception]) -> bool:
        return [kind.__module__, kind.__qualname__] in [[self.module, self.name], *self.bases]

    def dumps(self) -> str:
        return codec.canonical(asdict(self))

    def revive(self) -> Exception:
        """Rebuild the exception with what was stored, in its original class so `except` matches."""
        held = [Failure(**fields).revive() for fields in self.held]
        args = tuple(_value(self.args, held, None))
        kind = _loaded_class(self.module, self.name) or self._namesake(self.bases)
        if kind is pydantic.ValidationError and len(args) == 2:
            return _validation_error(*args)
        ways: list[Callable[[], Exception]] = [
            lambda: kind(*args),
            lambda: _blank(kind, args),
            lambda: self._namesake([b for b in self.bases if b[0] == "builtins"])(),
        ]
        for build in ways:
            with suppress(Exception):
                error = build()
                error.args = args
                for name, was in self.left_out.items():
                    # A constructor that takes a row would have put the message in its place.
                    if type(vars(error).get(name)).__name__ not in (was, "NoneType"):
                        del vars(error)[name]
                for name, tree in self.attributes.items():
                    if name in _slots(type(error)):
                        setattr(error, name, _value(tree, held, error))
                    else:
                        vars(error)[name] = _value(tree, held, error)
                if self.cause:
                    error.__cause__ = _value(self.cause, held, error)
                str(error)  # Some need attributes that could not be stored.
                return error
        return self._namesake([])(self.message)

    def _namesake(self, bases: list[list[str]]) -> type[Exception]:
        base = next(filter(None, (_loaded_class(*names) for names in bases)), Exception)
        return type(self.name, (base,), {"__module__": self.module, "_namesake": True})

    def __str__(self) -> str:
        return f"{self.name}: {self.message}" if self.message else self.name


_TOO_MUCH = object()


class _Recorder:
    """Stores an error with the errors that it holds, in its arguments, attributes and cause.

    In a tree, such an error is the note `{"error": index}`, into `Failure.held`, or `"self"`. A
    list, a tuple or a dict around it has the note `{"holds": ...}`.
    """

    def __init__(self) -> None:
        self.room = _MAX_HELD_BYTES
        self.open: list[BaseException] = []  # From the outermost to the one that is being stored.

    def failure(self, error: BaseException, trace: str = "") -> Failure:
        message, kind = storable(str(error)), type(error)
        given, attributes = _contents(error)
        held: dict[int, dict[str, Any]] = {}
        self.open.append(error)
        args = self.part(given, held)
        trees = {name: self.part(value, held) for name, value in attributes.items()}
        cause = self.part(error.__cause__, held)
        self.open.pop()
        return Failure(
            module=kind.__module__,
            name=kind.__qualname__,
            message=message,
            args=[message] if args is _TOO_MUCH else args,
            traceback=trace,
            attributes={name: tree for name, tree in trees.items() if tree is not _TOO_MUCH},
            bases=[[base.__module__, base.__qualname__] for base in kind.__mro__[1:-2]],
            ends=_ends(error),
            held=list(held.values()),
            cause=None if cause is _TOO_MUCH else cause,
            left_out={k: type(v).__name__ for k, v in attributes.items() if trees[k] is _TOO_MUCH},
        )

    def part(self, value: Any, held: dict[int, dict[str, Any]], depth: int = 0) -> codec.Tree:
        if isinstance(value, BaseException):
            return self.reference(value, held)
        if not _holds_errors(value, depth):
            return _small(value)
        is_dict = isinstance(value, dict)
        items = [
            self.part(item, held, depth + 1) for item in (value.values() if is_dict else value)
        ]
        keys = _small(list(value)) if is_dict else []
        if any(tree is _TOO_MUCH for tree in (keys, *items)):
            return _TOO_MUCH
        shape = "dict" if is_dict else "tuple" if isinstance(value, tuple) else "list"
        return noted([keys, items], {"holds": shape})

    def reference(self, error: BaseException, held: dict[int, dict[str, Any]]) -> codec.Tree:
        if error is self.open[-1]:
            return noted(None, {"error": "self"})
        if id(error) not in held:
            is_a_cycle = any(error is one for one in self.open)
            if is_a_cycle or self.room < 0 or len(self.open) > _MAX_HELD_DEPTH:
                return _TOO_MUCH
            depth = len(self.open)
            try:
                held[id(error)] = fields = vars(self.failure(error))
            except Exception:  # Such as a `__str__` that raises.
                del self.open[depth:]
                return _TOO_MUCH
            self.room -= len(codec.canonical(fields | {"held": []}))
        return noted(None, {"error": list(held).index(id(error))})


def _contents(error: Any) -> tuple[list[Any], dict[str, Any]]:
    """The arguments to build the error with, and its attributes."""
    attributes = {k: v for k, v in vars(error).items() if k[:2] != "__" or k == "__notes__"}
    slots = {name: getattr(error, name, None) for name in _slots(type(error))}
    attributes |= {name: value for name, value in slots.items() if value is not None}
    if isinstance(error, pydantic.ValidationError):
        findings = error.errors(include_url=False, include_context=False, include_input=False)
        return [error.title, findings[:20]], attributes
    if isinstance(error, BaseExceptionGroup):
        firsts = {frozenset(map(type, leaves(one))): one for one in reversed(error.exceptions)}
        kept = {*map(id, firsts.values()), *map(id, error.exceptions[:_MAX_MEMBERS])}
        return [error.message, [one for one in error.exceptions if id(one) in kept]], attributes
    if not isinstance(error, ValidationError):
        return list(error.args), attributes
    if "message" not in attributes:
        return [attributes.get("error_dict", attributes.get("error_list"))], attributes
    if isinstance(params := error.params, dict) and params:
        # They may hold a model instance, and a lazy message picks its plural form by them.
        attributes["params"] = {
            name: storable(str(value), _MAX_PARAM_LENGTH) if _small(value) is _TOO_MUCH else value
            for name, value in params.items()
        }
        if not str(error.message):
            attributes["message"] = error.messages[0].replace("%", "%%")
    return [attributes.get(name) for name in ("message", "code", "params")], attributes


def _slots(kind: type) -> list[str]:
    """Attributes that `vars()` does not show, such as `OSError.filename`."""
    return [
        name
        for base in kind.__mro__
        if base is not BaseExceptionGroup  # Its own are its arguments.
        for name, member in vars(base).items()
        # The `obj` of an AttributeError is whatever lacked the attribute, with all that it holds.
        if isinstance(member, MemberDescriptorType) and name[0] != "_" and name != "obj"
    ]


def _holds_errors(value: Any, depth: int) -> bool:
    if depth > 3 or not isinstance(value, list | tuple | dict):
        return isinstance(value, BaseException)
    items = value.values() if isinstance(value, dict) else value
    return any(_holds_errors(item, depth + 1) for item in islice(items, _MAX_PART_BYTES))


def _small(value: Any) -> codec.Tree:
    with suppress(InvalidValue):
        if len(codec.bare_text(tree := codec.encode(value))) <= _MAX_PART_BYTES:
            return tree
    return _TOO_MUCH


def _value(tree: codec.Tree, held: list[Exception], itself: Exception | None) -> Any:
    inner, note = split(tree)
    if "error" in note:
        return itself if note["error"] == "self" else held[note["error"]]
    if "holds" not in note:
        return restore_loaded(tree)
    keys, items = inner[0], [_value(item, held, itself) for item in inner[1]]
    if note["holds"] == "dict":
        return dict(zip(restore_loaded(keys), items, strict=True))
    return tuple(items) if note["holds"] == "tuple" else items


def _blank(kind: Any, args: tuple[Any, ...]) -> Any:
    """An instance of a class whose constructor takes other arguments than it keeps."""
    if issubclass(kind, BaseExceptionGroup):
        return BaseExceptionGroup.__new__(kind, *args)
    return kind.__new__(kind)


def _loaded_class(module: str, name: str) -> type[Exception] | None:
    """Find the class among those that are loaded, so that stored data never causes an import."""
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
    if isinstance(error, BaseExceptionGroup):
        ends = set(map(_ends, error.exceptions))
        return next(
            e for e in (RunState.FAILED, RunState.REJECTED, RunState.CANCELLED) if e in ends
        )
    if isinstance(error, Rejected):
        return RunState.REJECTED
    if isinstance(error, Stale | Ignore | TaskRevokedError):
        return RunState.CANCELLED
    return RunState.FAILED
