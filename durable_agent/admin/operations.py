"""Operations: the evidence about one paid call or send, and settling it when that is not enough."""

import json
from typing import Any

from django.http import HttpRequest

from durable_agent import api, registry
from durable_agent.access import MAX_NOTE
from durable_agent.admin import shared
from durable_agent.admin.actions import Action, ActionAdmin, Done, typed_json
from durable_agent.admin.base import PageContext
from durable_agent.admin.lists.operations import OperationList
from durable_agent.codec import examples
from durable_agent.errors import InvalidValue
from durable_agent.models import Decision, Operation
from durable_agent.reports import statements
from durable_agent.reports.operation_facts import Facts, facts_of
from durable_agent.rules.permissions import COMPENSATE, RESOLVE
from durable_agent.rules.states import Action as Resolution
from durable_agent.rules.states import Kind, OperationState
from durable_agent.runs.resolving import compensator, example_for, known_result, needs_a_result
from durable_agent.sends import resolutions
from durable_agent.text import short_name
from durable_agent.web.editing import note_of

MAX_RECEIPTS = 20


def _happened(request: HttpRequest, operation: Operation) -> Done:
    result = _typed_result(request, operation)
    _resolve(request, operation, happened=request.POST.get("ref", ""), result=result)
    return Done(f"Recorded that {operation} happened.")


def _typed_result(request: HttpRequest, operation: Operation) -> Any:
    """The result from the form, as JSON. Plain text needs no quotes if the task returns text."""
    if not (text := request.POST.get("result", "").strip()):
        return known_result(operation)
    is_text = examples.returns_text(registry.types_of(operation.task))
    if is_text and text != "null" and not text.startswith(('"', "[", "{")):
        return text
    return typed_json(request, "result", "The result", example_for(operation))


def _resend(request: HttpRequest, operation: Operation) -> Done:
    frees_key = resolutions.holds_orphaned_key(operation)
    _resolve(request, operation, resend=True)
    if frees_key:
        return Done(f"Recorded that {operation} did not happen. Its business key is free.")
    if operation.run.has_ended:
        return Done(f"Recorded that {operation} did not happen. Its run has to be resumed.")
    return Done(f"Ordered another attempt of {operation}.")


def _abandon(request: HttpRequest, operation: Operation) -> Done:
    _resolve(request, operation, abandon=True)
    return Done(f"Abandoned {operation}.")


def _compensate(request: HttpRequest, operation: Operation) -> Done:
    effect = request.POST.get("effect", "")
    run = api.compensate(operation, effect=effect, user=request.user, note=note_of(request))
    return Done(f"Started {run.chain} to undo {effect}.")


def _named_the_same_effect(request: HttpRequest, operation: Operation, record: Decision) -> bool:
    typed = request.POST.get("ref") or request.POST.get("effect", "")
    latest = statements.resolutions(operation, Resolution(record.action))[-1:]
    return any(said.get("effect") in (typed, typed.strip()) for said in latest)


def _resolve(request: HttpRequest, operation: Operation, **resolution: Any) -> None:
    try:
        attempt = int(request.POST.get("attempt", ""))
    except ValueError:
        raise InvalidValue(
            f"The form does not say which attempt of {operation} you checked. "
            "Look at the attempts below, and send it again."
        ) from None
    api.resolve(operation, attempt=attempt, user=request.user, note=note_of(request), **resolution)


def _result_field(operation: Operation, facts: Facts) -> PageContext:
    """How the form asks for a result. It does not if that is known ahead, or there is none."""
    types = registry.types_of(operation.task)
    is_known = facts.clues.result is not None and operation.state != OperationState.DONE
    is_text = examples.returns_text(types)
    example = facts.result_example
    return {
        "asks_for_result": not (is_known or examples.returns_nothing(types)),
        "needs_result": needs_a_result(operation),
        "result_is_text": is_text,
        "result_example": json.loads(example) if example and is_text else example,
    }


class OperationAdmin(OperationList, ActionAdmin):
    acting_permissions = (RESOLVE, COMPENSATE)
    page_actions = (
        Action("happened", _happened, RESOLVE, had_same_values=_named_the_same_effect),
        Action("resend", _resend, RESOLVE),
        Action("abandon", _abandon, RESOLVE),
        Action("compensate", _compensate, COMPENSATE, had_same_values=_named_the_same_effect),
    )
    page_related = ("run", "payload")
    stylesheets = shared.STYLESHEETS

    def page_context(self, request: HttpRequest, operation: Any) -> PageContext:
        viewer = shared.viewer_of(self, request, operation.run)
        verdict, facts = operation.verdict, facts_of(operation, viewer)
        kind = "Send" if operation.kind == Kind.SEND else "Paid call"
        undo, allowed = compensator(operation), resolutions.allowed(operation)
        undoable = [one for one in facts.effects if undo and one.is_named and not one.is_seen_to]
        uncleared = [one.attempt for one in facts.attempts[operation.cleared_count :]]
        page = shared.page_number(request, "receipts")
        return {
            **shared.payloads(viewer),
            "title": f"{kind}: {short_name(operation.step_name)}",
            "verdict": verdict,
            "safe_action": facts.safe_action,
            "facts": facts,
            "clues": [*facts.clues.ids.items(), *facts.clues.details.items()],
            "may_land_until": resolutions.resend_waits_until(operation, uncleared, operation.now),
            "frees_key": resolutions.holds_orphaned_key(operation),
            "undo": undo,
            "undoable": undoable,
            "resolutions": operation.decisions.filter(approval=None),
            "approval": operation.approvals.only("operation_id", "state").last(),
            "receipts": shared.receipts(operation.receipts.all(), MAX_RECEIPTS, page),
            "allowed": allowed,
            **(_result_field(operation, facts) if allowed else {}),
            "may_resolve": request.user.has_perm(RESOLVE),
            "may_compensate": request.user.has_perm(COMPENSATE),
            "max_note": MAX_NOTE,
        }
