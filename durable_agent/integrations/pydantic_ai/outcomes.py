"""What the end of a tool's call proves, and how it is stored.

pydantic-ai turns signals such as `ModelRetry` and `ApprovalRequired` into values. Stored as any
other result, they would make the ledger say that a send was done when it was not.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from django.core.exceptions import ObjectDoesNotExist
from pydantic_ai.durable_exec import ResultCodec
from pydantic_ai.messages import is_multi_modal_content, tool_return_ta

from durable_agent.errors import Refused
from durable_agent.integrations.agents.steps import Body, ToolKind
from durable_agent.integrations.agents.tools import refusal_for_model
from durable_agent.integrations.clients import packages_of
from durable_agent.rules.failures import outcome_of
from durable_agent.rules.http import http_errors
from durable_agent.rules.states import WITHOUT_EFFECT, Kind
from durable_agent.tasks import PaidTask, SendTask, StepTask

_NATIVE = "pydantic_ai"  # The key of a tool's outcome that is more than a value.
# Marks a collection that became a list as JSON. The model gets a real list item by item, and any
# other collection as one text.
_IS_TUPLE = "is_tuple"
_ASKS_AGAIN = ("model_retry", "tool_failed")
_SIGNALS = (*_ASKS_AGAIN, "approval_required", "call_deferred", "run_cancelled", "validation_error")
_NO_ANSWER = re.compile("timed out|connection closed", re.IGNORECASE)


class Declined(Refused):
    """The tool signalled that it did not act. `outcome` is the signal, for pydantic-ai."""

    outcome: dict[str, Any]


class AsTheModelReads(ResultCodec[Any]):
    """Stores a result as the model reads it. pydantic-ai's codec would drop aliases, for one."""

    def __init__(self, inner: ResultCodec[Any]) -> None:
        self.inner = inner

    def dump(self, value: Any) -> object:
        marks = {}

        def as_told(result: Any) -> Any:
            told = _json_but_for_files(result)
            if isinstance(told, list) and not isinstance(result, list):
                marks[_IS_TUPLE] = True
            return "null" if told is None and result is not None else told  # None is told as "".

        with suppress(ValueError, TypeError):  # The inner codec names what cannot be stored.
            value = _with_result(value, as_told)
        payload: Any = self.inner.dump(value)
        return payload | marks

    def load(self, payload: Any) -> Any:
        value = self.inner.load({key: one for key, one in payload.items() if key != _IS_TUPLE})
        return _with_result(value, tuple) if _IS_TUPLE in payload else value


def _with_result(outcome: Any, change: Callable[[Any], Any]) -> Any:
    if not hasattr(outcome, "result"):  # It is a signal.
        return outcome
    result = outcome.result
    if "pydantic_ai" in packages_of(result) and hasattr(result, "return_value"):  # A ToolReturn.
        return replace(outcome, result=replace(result, return_value=change(result.return_value)))
    return replace(outcome, result=change(result))


def _json_but_for_files(value: Any) -> Any:
    if is_multi_modal_content(value):
        return value
    if type(value) is dict:
        return {key: _json_but_for_files(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_json_but_for_files(item) for item in value]
    return tool_return_ta.dump_python(value, mode="json", by_alias=True)


async def of_call(body: Body, params: Any, tool: str, kind: ToolKind | None, is_local: bool) -> Any:
    """Call the tool inside its step. Returns what to store, or raises what the ledger must know."""
    raised = _capture_errors(params) if is_local and kind is SendTask else []
    outcome = await body()
    signal, message = outcome["kind"], outcome.get("message", "")
    if signal in _SIGNALS and kind is not StepTask:
        said = f"{tool} ended with {signal.replace('_', ' ')}. {message}".strip()
        if _is_in_doubt(outcome, params.name, kind, is_local) or any(map(_hides_a_doubt, raised)):
            raise RuntimeError(
                f"{said} It may have had its effect. If it is free to repeat, say so with "
                f"tools={{{tool!r}: StepTask}}. Where it surely did nothing, raise Refused."
            )
        if kind is SendTask or (kind is PaidTask and signal == "approval_required"):
            declined = Declined(said)
            declined.outcome = outcome
            raise declined
    return _stored(outcome)


def answer_to(refusal: Exception) -> Any:
    """Return what the agent gets for a refused call, in the form of a stored result."""
    if isinstance(refusal, Declined) and hasattr(refusal, "outcome"):
        return {_NATIVE: refusal.outcome}
    return refusal_for_model(refusal)


def restored(stored: Any) -> Any:
    return stored[_NATIVE] if _is_native(stored) else {"kind": "tool_return", "result": stored}


def _is_in_doubt(outcome: dict[str, Any], name: str, kind: ToolKind | None, is_local: bool) -> bool:
    signal = outcome["kind"]
    if signal in _ASKS_AGAIN:
        # pydantic-ai asks the model to call again after a timeout, and after any error of MCP's.
        return bool((kind and not is_local) or _NO_ANSWER.search(outcome["message"]))
    if signal == "validation_error" and not is_local and outcome["title"] == name:
        return False  # A dynamic toolset checks the arguments within the call, before the tool.
    # The tool may have failed to read its provider's reply, or have handed its work over.
    return kind is SendTask and signal != "approval_required"


def _capture_errors(params: Any) -> list[Exception]:
    """Return a list that collects what the tool's function raises.

    pydantic-ai's outcome keeps only an error's message, and `_hides_a_doubt` needs its cause.
    """
    raised, function = [], params.tool.call_func

    async def keeping(*args: Any) -> Any:
        try:
            return await function(*args)
        except Exception as error:
            raised.append(error)
            raise

    vars(params)["tool"] = replace(params.tool, call_func=keeping)
    return raised


def _hides_a_doubt(signal: Exception) -> bool:
    """Whether the signal was raised while handling an error that may have had an effect.

    `except ReadTimeout: raise ModelRetry(...)`, for one, does not show that nothing was sent.
    """
    error = signal.__cause__ or signal.__context__
    if error is None or isinstance(error, ObjectDoesNotExist):
        return False
    return outcome_of(error, http_errors, Kind.SEND) not in WITHOUT_EFFECT


def _stored(outcome: dict[str, Any]) -> Any:
    """Return what to store. A plain result stays as it is, so a person can read or supply one."""
    has_more = any(value for key, value in outcome.items() if key not in ("kind", "result"))
    if outcome["kind"] == "tool_return" and not has_more and not _is_native(outcome["result"]):
        return outcome["result"]
    return {_NATIVE: outcome}


def _is_native(stored: Any) -> bool:
    return isinstance(stored, dict) and _NATIVE in stored
