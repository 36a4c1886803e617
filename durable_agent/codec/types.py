"""Trees as the values that a function's annotations promise."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import BoundArguments, Parameter
from typing import Any, TypeAlias

from pydantic import TypeAdapter, ValidationError

from durable_agent.codec import classes, trees, wrappers
from durable_agent.codec.annotations import adapter_for, lookalikes, resolve
from durable_agent.codec.encoding import Encoder, encode
from durable_agent.codec.restoring import NotKept, restore
from durable_agent.codec.trees import ZONE_KEYS, Tree, bare_text, canonical, decode
from durable_agent.errors import InvalidValue

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

_RESULT = wrappers.RESULT


def _anything(*args: Any, **kwargs: Any) -> Any:
    """Stands for a function whose signature is not to be used."""


class Types:
    """The parameters and result of one task. What has no annotation is plain data."""

    def __init__(
        self,
        task: str,
        function: Callable[..., Any] = _anything,
        *,
        hooks: Sequence[Callable[..., Any]] = (),
        takes_other_arguments: bool = False,
    ) -> None:
        """`hooks` are methods of the task's classes that get its arguments before `function`."""
        self.task = task
        self.signature = inspect.signature(function)
        parameters = self.signature.parameters.values()
        annotations = {p.name: p.annotation for p in parameters}
        annotations[_RESULT] = self.signature.return_annotation
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        hints = {
            name: Any if annotation is Parameter.empty else resolve(annotation, namespace)
            for name, annotation in annotations.items()
        }
        package = namespace.get("__name__", "").partition(".")[0]
        self._adapters = {name: adapter_for(hint) for name, hint in hints.items()}
        self._named = {name: classes.named_in(hint) for name, hint in hints.items()}
        self._lookalikes = {name: lookalikes(hint, package) for name, hint in hints.items()}
        self._positional = [p.name for p in parameters if p.kind < Parameter.VAR_POSITIONAL]
        self._arities: set[int] = set()  # Counts of positional arguments that it is known to take.
        self._variadic = {p.kind: p.name for p in parameters}
        # An argument whose JSON is that of its default gets the default itself. So an enum with no
        # annotation stays one, and `x: int = None` accepts None.
        self._defaults: dict[str, tuple[str, str]] = {}
        for p in parameters:
            if p.default is None or (p.default is not p.empty and not self._adapters[p.name]):
                with suppress(InvalidValue):
                    tree = encode(p.default)
                    self._defaults[p.name] = canonical(tree), bare_text(tree)
        # A wrapper may supply arguments of its own, and then the signature is not the caller's.
        decorators = list(wrappers.decorators_of(function))
        self._undeclared = Types(task) if decorators or takes_other_arguments else None
        # A wrapper may also convert an argument, and then callers need not meet its annotation.
        unconverted = wrappers.hints_for_callers(hints, self._positional, [*hooks, *decorators])
        self._unconverted = {
            name: (adapter_for(hint), classes.named_in(hint)) for name, hint in unconverted.items()
        }
        self._always_converted = {n for n in unconverted if wrappers.is_never_stored(hints[n])}

    def adapter(self, name: str) -> TypeAdapter[Any] | None:
        """The validator of a parameter, or None if it is plain data."""
        if name in self._always_converted:
            return self._unconverted[name][0]
        return self._adapters[name]

    def name_at(self, index: int) -> str:
        """The parameter that takes the positional argument at `index`."""
        if index < len(self._positional):
            return self._positional[index]
        return self._variadic.get(Parameter.VAR_POSITIONAL, f"number {index + 1}")

    def taking(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Types":
        """Return the types that apply to this call, or raise if the task cannot take it."""
        if not kwargs and len(args) in self._arities:
            return self
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            if self._undeclared:
                return self._undeclared
            raise InvalidValue(
                f"{self.task} cannot take these arguments: {error}. "
                f"It takes ({', '.join(self.signature.parameters)})."
            ) from None
        if not kwargs:
            self._arities.add(len(args))
        return self

    def arguments(self, args: Sequence[Tree], kwargs: Mapping[str, Tree]) -> Arguments:
        """Fresh, typed values for one call."""
        args = trees.split(args)[0]  # They may have been encoded together, as a tuple.
        types = self.taking(args, kwargs)
        named, rest = types.signature.parameters, types._variadic.get(Parameter.VAR_KEYWORD, "")
        return (
            tuple(types._load(types.name_at(index), tree) for index, tree in enumerate(args)),
            {key: types._load(key if key in named else rest, tree) for key, tree in kwargs.items()},
        )

    def payload(self, args: Sequence[Tree], kwargs: Mapping[str, Tree]) -> dict[str, Tree]:
        """Every argument by name, defaults too, as the body will see it."""
        types = self.taking(args, kwargs)
        signature, (values, keywords) = types.signature, self.arguments(args, kwargs)
        passed = signature.bind(*values, **keywords).arguments
        payload = {}
        for name, parameter in signature.parameters.items():
            if name in passed:
                payload[name] = encode(passed[name], self._describe(name))
            elif parameter.default is not Parameter.empty:
                with suppress(InvalidValue):  # Such as a sentinel, which is left to the function.
                    payload[name] = encode(self._load(name, encode(parameter.default)))
        return {name: types._without_evident_classes(name, tree) for name, tree in payload.items()}

    def _without_evident_classes(self, name: str, tree: Tree) -> Tree:
        """Drop the class names from an argument's notes if its annotation gives the same classes.

        The payload's hash and its approval then stay valid when a deploy moves or renames a model.
        """
        if not isinstance(tree, list | dict) or not trees.has_notes(trees.written(tree)):
            return tree
        if self.signature.parameters[name].kind is Parameter.VAR_POSITIONAL:
            return [self._without_classes(name, item) for item in trees.split(tree)[0]]
        if self.signature.parameters[name].kind is Parameter.VAR_KEYWORD:
            return {key: self._without_classes(name, item) for key, item in dict(tree).items()}
        return self._without_classes(name, tree)

    def _without_classes(self, name: str, tree: Tree) -> Tree:
        lean = trees.keeping(tree, (*ZONE_KEYS, "unset", "added"))
        with suppress(InvalidValue):
            if lean == tree or encode(self._load(name, lean)) == tree:
                return lean
        return tree

    def spread(self, payload: Mapping[str, Tree]) -> tuple[list[Tree], dict[str, Tree]]:
        """A payload as positional and keyword trees again."""
        if gone := payload.keys() - self.signature.parameters.keys():
            if self._undeclared and gone <= {"args", "kwargs"}:
                return self._undeclared.spread(payload)
            raise InvalidValue(
                f"{self.task} no longer takes {', '.join(sorted(gone))}, which the stored call "
                "holds. Give the task that parameter again."
            )
        bound = BoundArguments(self.signature, dict(payload))
        return list(bound.args), bound.kwargs

    def exactly(self, payload: Mapping[str, Tree]) -> Arguments:
        """Return a stored payload's arguments. Raises if today's annotations would alter them."""
        spread = self.spread(payload)
        as_read = self.payload(*spread)
        for name, stored in payload.items():
            if as_read.get(name) != stored and not _is_same_but_for_new_fields(
                as_read.get(name), stored
            ):
                raise InvalidValue(
                    f"{self._describe(name)} is no longer read as it was stored and reviewed. "
                    "Undo the change to its annotation or validators, or start a new run."
                )
        return self.arguments(*spread)

    def conform(self, result: Any) -> Tree:
        """The tree of a result, checked against the return annotation."""
        encoder = Encoder(self._describe(_RESULT))
        tree = encoder.walk(result, 0)
        return self.conform_stored(tree) if self._adapters[_RESULT] or encoder.has_losses else tree

    def conform_stored(self, tree: Tree) -> Tree:
        """As `conform`, for a result that is a tree already. Decoding it would drop its notes."""
        if (value := self._load(_RESULT, tree)) is tree or not self._adapters[_RESULT]:
            return tree
        return encode(value, self._describe(_RESULT))

    def may_return_none(self) -> bool:
        try:
            self._load(_RESULT, None)
        except InvalidValue:
            return False
        return True

    def result(self, tree: Tree) -> Any:
        """A stored result: typed, or plain data if the annotation has changed since."""
        try:
            return self._validate(_RESULT, tree)
        except InvalidValue:
            return decode(tree)

    def _load(self, name: str, tree: Tree) -> Any:
        if name in self._defaults and canonical(tree) in self._defaults[name]:
            return self.signature.parameters[name].default
        if self._adapters[name] is None:
            return self._validate(name, tree)
        if pair := self._lookalikes[name]:
            raise InvalidValue(
                f"{self._describe(name)} could not be restored: as JSON, a {pair[1].__name__} "
                f"looks like a {pair[0].__name__}. Give each a Literal field that tells them apart."
            )
        value = self._validate(name, tree)
        if value is not tree and not self._is_stable(name, tree):
            raise InvalidValue(
                f"{self._describe(name)} is changed anew each time that it is validated, and it is "
                "validated at every step. Move that conversion from the validator into a task."
            )
        return value

    def _is_stable(self, name: str, tree: Tree) -> bool:
        """Whether validating the value a second time leaves it as the first time did."""
        try:
            once = encode(self._validate(name, tree))
        except InvalidValue:  # Validated into something that is used and never stored.
            return True
        if once == tree:
            return True
        # This value is only compared and never stored, so its `lost` notes are dropped.
        twice = self._validate(name, trees.keeping(once, (*ZONE_KEYS, "class", "unset", "state")))
        return bare_text(encode(twice, checks=False)) == bare_text(once)

    def _validate(self, name: str, tree: Tree) -> Any:
        try:
            return self._restore(name, tree, self._adapters[name], self._named[name])
        except InvalidValue:
            if name not in self._unconverted:
                raise
        return self._restore(name, tree, *self._unconverted[name])

    def _restore(self, name: str, tree: Tree, adapter: TypeAdapter[Any] | None, named: Any) -> Any:
        validate = adapter and partial(adapter.validate_python, strict=False, by_name=True)
        try:
            return restore(tree, named, validate)
        except NotKept as error:
            raise InvalidValue(f"{self._describe(name)} cannot be restored: {error}.") from None
        except ValidationError as error:
            findings = "; ".join(
                ": ".join(filter(None, [".".join(map(str, found["loc"])), found["msg"]]))
                for found in error.errors()[:5]
            )
        except Exception as error:  # pydantic passes on whatever else a validator raises.
            findings = f"{type(error).__name__}: {error}"
        raise InvalidValue(
            f"{self._describe(name)} does not fit its annotation ({findings}). "
            "Change the value or the annotation."
        )

    def _describe(self, name: str) -> str:
        thing = "The result" if name == _RESULT else f"The argument {name!r}"
        return f"{thing} of {self.task}"


def _is_same_but_for_new_fields(tree: Tree, part: Tree) -> bool:
    """Whether `tree` is `part`, but for fields that a model has gained since."""
    (tree, now), (part, then) = trees.split(tree), trees.split(part)
    set_otherwise = {*now.get("unset", ())} ^ {*then.get("unset", ())}
    if set_otherwise.intersection(trees.fields_of(part) or ()):
        return False
    if any(now.get(key) != item for key, item in then.items() if key not in ("unset", "added")):
        return False
    if isinstance(tree, dict) and isinstance(part, dict):
        return all(
            key in tree and _is_same_but_for_new_fields(tree[key], item)
            for key, item in part.items()
        )
    if isinstance(tree, list) and isinstance(part, list):
        return len(tree) == len(part) and all(map(_is_same_but_for_new_fields, tree, part))
    return bool(tree == part)
