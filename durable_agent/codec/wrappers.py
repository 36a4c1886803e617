"""What callers may give a task whose arguments are converted on the way to its function.

A base class or a decorator may take an id, and give the function the object. The function's
annotations then describe what it gets, and not what is stored. Most wrappers convert nothing, so
the annotations still hold unless there is a sign that a value is converted.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

from pydantic import PydanticSchemaGenerationError, PydanticUserError, TypeAdapter

from durable_agent.codec.annotations import resolve

RESULT = "return"


def decorators_of(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """The wrappers around a function, outermost first."""
    while hasattr(function, "__wrapped__"):
        yield function
        function = function.__wrapped__


def hints_for_callers(
    hints: Mapping[str, Any], positional: Sequence[str], wrappers: Sequence[Callable[..., Any]]
) -> dict[str, Any]:
    """Return, by parameter and for the result, the type to try if a value does not fit `hints`."""
    if not wrappers:
        return {}
    found = {name: Any for name, hint in hints.items() if is_never_stored(hint)}
    for wrapper in reversed(wrappers):  # The outermost has the last word.
        for name, hint in _declared_by(wrapper, hints, positional):
            if hints[name] is not Any and hint != hints[name]:
                found[name] = hint
    return found


def is_never_stored(hint: Any) -> bool:
    """Whether it names a class that pydantic cannot build, such as a model of Django's."""
    try:
        TypeAdapter(hint)
    except PydanticUserError as error:
        return isinstance(error, PydanticSchemaGenerationError)
    return False


def _declared_by(
    wrapper: Callable[..., Any], hints: Mapping[str, Any], positional: Sequence[str]
) -> Iterator[tuple[str, Any]]:
    """The function's parameters to which the wrapper gives another name or a type of its own."""
    try:
        signature = inspect.signature(wrapper, follow_wrapped=False)
    except ValueError:  # It is written in C, as `functools.cache` is.
        return
    namespace = getattr(inspect.unwrap(wrapper), "__globals__", {})

    def hint_of(annotation: Any) -> Any:
        return Any if annotation is Parameter.empty else resolve(annotation, namespace)

    for place, own in enumerate(signature.parameters.values()):
        hint = hint_of(own.annotation)
        if own.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            continue
        if own.name in hints:
            if hint is not Any:
                yield own.name, hint
        elif own.kind is not Parameter.KEYWORD_ONLY and place < len(positional):
            yield positional[place], hint
    if (hint := hint_of(signature.return_annotation)) is not Any:
        yield RESULT, hint
