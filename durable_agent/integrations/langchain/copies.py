"""Copies of LangChain's models and tools that behave differently. The user's own stay as they are.

LangChain asks a model or a tool for its class, its fields and its own methods, such as
`bind_tools`. A wrapper would have to pass all that on, so the copy is of a subclass instead.
"""

from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel

Original = TypeVar("Original", bound=BaseModel)


def with_mixin(original: Original, mixin: type, state: Any) -> Original:
    """A copy on which the mixin's methods come first. They find `state` as `self._durable`."""
    copy = original.model_copy()
    object.__setattr__(copy, "__class__", _subclass(mixin, type(original)))
    vars(copy)["_durable"] = state
    return copy


def without_mixin(copy: Any) -> Any:
    """Another copy, of the class that `with_mixin` was given."""
    plain = copy.model_copy()
    object.__setattr__(plain, "__class__", type(copy).__bases__[-1])
    del vars(plain)["_durable"]
    return plain


@cache
def _subclass(mixin: type, kind: type) -> type:
    return type(kind.__name__, (mixin, kind), {"__module__": kind.__module__})
