"""A session whose reads and writes are steps.

A replay is given the history that the first pass read, and adds nothing again. The SDK's sessions
have no transaction that a step could join, so a write that a crash interrupted is checked against
the session itself.
"""

import inspect
from collections import Counter
from collections.abc import Awaitable, Callable
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

from agents import OpenAIConversationsSession, Session, SessionSettings
from pydantic_core import to_jsonable_python

from durable_agent import codec
from durable_agent.api import current
from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.integrations.agents import steps
from durable_agent.integrations.openai_agents.messages import messages_of
from durable_agent.tasks import StepTask

_METHODS = ("get_items", "add_items", "pop_item", "clear_session")
_EVERYTHING = 2**31 - 1  # As a limit. With None, a session would apply its own.

# The writes that each SQLite session in memory holds, by the key of the step that came before.
_in_memory: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def as_steps(session: Any) -> Session | None:
    if session is None:
        return None
    kind = type(session).__name__
    if not all(callable(getattr(session, name, None)) for name in _METHODS):
        raise InvalidValue(f"session= is a {kind}. Give a Session, such as a SQLiteSession.")
    if callable(getattr(session, "run_compaction", None)):
        raise Unsupported(
            f"The {kind} compacts its history by a paid request that would go around the ledger. "
            "Give the session that it wraps, and call run_compaction() in a PaidTask."
        )
    if not isinstance(session, OpenAIConversationsSession):
        return _StepSession(session)
    try:
        session.session_id  # noqa: B018
    except ValueError:
        raise Unsupported(
            f"The {kind} has no conversation_id=, so each replay would begin another "
            "conversation. Create the conversation in a step, and give the session its id."
        ) from None
    return _StepConversation(session)


class _StepSession:
    """Each method takes `wrapper`, since the SDK passes the run's context only if all do."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.session_id = inner.session_id
        self.session_settings: SessionSettings | None = getattr(inner, "session_settings", None)
        self._takes_wrapper = all(
            "wrapper" in inspect.signature(getattr(inner, name)).parameters for name in _METHODS
        )

    async def get_items(self, limit: int | None = None, wrapper: Any = None) -> Any:
        return await self._step("read", lambda: self._read(limit, wrapper))

    async def add_items(self, items: list[Any], wrapper: Any = None) -> None:
        """Two steps: count the session's items that are like these, and then add them.

        If a pass ended between the two, the counts show which of the items arrived.
        """
        marks, is_first_try = list(map(_fingerprint, to_jsonable_python(items))), False

        async def count_first() -> dict[str, Any]:
            nonlocal is_first_try
            counts = await self._count(marks, wrapper)
            is_first_try = True
            return {"key": current().idempotency_key, "counts": dict(counts)}

        async def add() -> None:
            nonlocal is_first_try
            missing, may_have_arrived, is_first_try = items, not is_first_try, False
            if may_have_arrived:
                arrived = await self._count(marks, wrapper) - Counter(before["counts"])
                missing = _without(items, marks, arrived)
            if missing:
                await self._call("add_items", missing, wrapper=wrapper)
            self._note_write(before["key"])

        before = await self._step("check", count_first, marks)
        await self._step("add", add, marks)
        if self._note_write(before["key"]):
            await self._call("add_items", items, wrapper=wrapper)

    async def pop_item(self, wrapper: Any = None) -> Any:
        """The SDK takes items back only to retry a request, and its retries are off."""
        raise self._refusal("pop_item")

    async def clear_session(self, wrapper: Any = None) -> None:
        raise self._refusal("clear_session")

    def _note_write(self, key: str) -> bool:
        """Whether the session is in memory and lacked this write, as a replay's new one does."""
        if str(getattr(self.inner, "db_path", "")) != ":memory:":
            return False
        held = _in_memory.setdefault(self.inner, set())
        was_missing = key not in held
        held.add(key)
        return was_missing

    async def _count(self, marks: list[str], wrapper: Any) -> Counter[str]:
        history = await self._read(_EVERYTHING, wrapper)
        return Counter(filter(set(marks).__contains__, map(_fingerprint, history)))

    async def _read(self, limit: int | None, wrapper: Any) -> Any:
        given = {} if limit is None else {"limit": limit}
        return to_jsonable_python(await self._call("get_items", wrapper=wrapper, **given))

    async def _call(self, method: str, *args: Any, wrapper: Any, **given: Any) -> Any:
        if self._takes_wrapper and wrapper is not None:
            given["wrapper"] = wrapper
        result = getattr(self.inner, method)(*args, **given)
        return await result if inspect.isawaitable(result) else result

    def _step(self, verb: str, body: Callable[[], Awaitable[Any]], marks: Any = None) -> Any:
        name, arguments = f"session:{verb}", {"session": self.session_id, "items": marks}
        return steps.call_tool(name, body, tool=name, arguments=arguments, kind=StepTask)

    def _refusal(self, method: str) -> Unsupported:
        return Unsupported(
            f"{method}() was called on the session of a running agent, where each replay would "
            "repeat it. Call it in a step, before or after Runner.run()."
        )


class _StepConversation(_StepSession, OpenAIConversationsSession):
    """The SDK prepares items differently for a session of this class."""


def _fingerprint(item: Any) -> str:
    """Only what a store keeps of an item, since it may add an id or reshape a message's text."""
    if "call_id" in item:
        facts = [item.get("type"), item["call_id"]]
    elif "role" in item:
        facts = messages_of([item])
    else:
        facts = [item.get("type"), item.get("id")]
    return sha256(codec.canonical(codec.encode(facts)).encode()).hexdigest()[:32]


def _without(items: list[Any], marks: list[str], arrived: Counter[str]) -> list[Any]:
    missing = []
    for item, mark in zip(items, marks, strict=True):
        arrived[mark] -= 1
        if arrived[mark] < 0:
            missing.append(item)
    return missing
