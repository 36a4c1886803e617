"""Chains, groups, chords and maps, as the nodes of a plan.

A chain is its nodes in a row. A group is one node with a branch for each member, and a chord is
that node followed by the body. Each shape hands its options down as Celery does.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from celery import current_app
from celery.canvas import (
    Signature,
    chord,
    chunks,
    group,
    maybe_signature,
    maybe_unroll_group,
    xmap,
    xstarmap,
)
from celery.utils.functional import arity_greater, maybe_list

from durable_agent import registry
from durable_agent.celery import private
from durable_agent.celery.canvas import calls
from durable_agent.celery.canvas.calls import Options
from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.rules.plan import GROUP, Plan, PlanNode
from durable_agent.rules.states import Kind

MAX_STEPS = 10_000

_MAPS = (xmap, xstarmap, chunks)
_IDS = ("task_id", "group_id")
_OF_THE_END = (*_IDS, "link", "chord", "group_index", "reply_to")
_OF_THE_START = ("countdown", "eta", "expires")


def plan_of(members: Iterable[Any], outer: Options, *, leads: bool) -> Plan:
    """`leads` says that the first of them is due now, and waits for no other step."""
    nodes = _in_sequence(list(map(maybe_signature, members)), outer, leads)
    if not nodes:
        raise Unsupported("The chain is empty. Give it at least one task.")
    if len(nodes) > MAX_STEPS:
        raise InvalidValue(f"The chain is longer than the limit of {MAX_STEPS:,} steps. Split it.")
    return Plan(nodes)


def has_durable_task(signature: Signature | None) -> bool:
    if signature is None:
        return False
    if isinstance(signature, chord):
        return any(map(has_durable_task, [*_members(signature.tasks), signature.body]))
    if isinstance(signature, private.Chain | group):
        return any(map(has_durable_task, _members(signature)))
    call = signature.kwargs["task"] if isinstance(signature, _MAPS) else signature
    return hasattr(current_app.tasks.get(call["task"]), "step_kind")


def with_options(signature: Signature, options: Options) -> Signature:
    """A copy that keeps the arguments, which the `clone()` of a chain or a group drops."""
    if not options:
        return signature
    changed = dict.__new__(type(signature))
    vars(changed).update(vars(signature))
    changed.update(signature, options=_merged(signature, options, own_wins=()))
    return changed


def _merged(signature: Signature, outer: Options, own_wins: Iterable[str] = _IDS) -> dict[str, Any]:
    """The signature's options under those from outside. Callbacks and errbacks add up."""
    own = signature["options"]
    if not (own or any(value is not None for value in outer.values())):
        return {"link": [], "link_error": []}
    options = {**own, **{name: value for name, value in outer.items() if value is not None}}
    options |= {name: own[name] for name in own_wins if own.get(name)}
    for name in ("link", "link_error"):
        first = maybe_list(own.get(name)) or []
        options[name] = [*first, *(s for s in maybe_list(outer.get(name)) or [] if s not in first)]
    return options


def _nodes(signature: Signature, outer: Options, leads: bool) -> list[PlanNode]:
    options = _merged(signature, outer)
    if isinstance(signature, _MAPS):
        return [_map(signature, options, leads)]
    if isinstance(signature, private.Chain):
        nodes = _chain_of(_members(signature), options, leads)
    elif isinstance(signature, chord):
        nodes = _chord_of(signature, options, leads)
    elif isinstance(signature, group):
        nodes = [_group_of(_members(signature), options, leads)]
    else:
        return [_with_followers(calls.node_of(signature, options, leads=leads), options)]
    if nodes:
        kwargs = signature.kwargs.get("kwargs") or {}  # Only a chord has any of its own.
        nodes[0] = nodes[0].given(*calls.encoded(nodes[0].task, signature["args"], kwargs))
    return nodes


def _chain_of(members: list[Signature], options: Options, leads: bool) -> list[PlanNode]:
    """As in Celery, a group of one task in a chain is that task, and an empty one is nothing."""
    members = [
        maybe_signature(maybe_unroll_group(m)) if isinstance(m, group) else m for m in members
    ]
    kept = [one for one in members if not isinstance(one, group) or _members(one)]
    return _in_sequence(kept or members[:1], options, leads)


def _in_sequence(members: list[Signature], outer: Options, leads: bool) -> list[PlanNode]:
    nodes: list[PlanNode] = []
    for index, member in enumerate(members):
        is_last = index == len(members) - 1
        share = {
            name: value
            for name, value in outer.items()
            if (is_last if name in _OF_THE_END else index == 0)
        }
        is_header = isinstance(member, group) and not is_last
        share["link_error"] = _header_errbacks(outer) if is_header else outer.get("link_error")
        nodes += _nodes(member, share, leads and not nodes)
    return nodes


def _chord_of(signature: Signature, options: Options, leads: bool) -> list[PlanNode]:
    if signature.body is None:
        raise Unsupported("The chord has no body. Write chord(header, body).")
    # The run itself joins the header, so no member reports to Celery's chord.
    of_header = _without(options, *_OF_THE_END) | {"link_error": _header_errbacks(options)}
    header = _group_of(_members(signature.tasks), {**of_header, "chord": False}, leads)
    return [
        header,
        *_nodes(maybe_signature(signature.body), _without(options, *_OF_THE_START), False),
    ]


def _header_errbacks(options: Options) -> list[Signature]:
    if not current_app.conf.task_allow_error_cb_on_chord_header:
        return []
    return list(maybe_list(options.get("link_error")) or [])


def _group_of(members: list[Signature], options: Options, leads: bool) -> PlanNode:
    if options.get("link"):
        raise Unsupported("A group cannot have a link. Make it a chord: group | callback.")
    shared = _without(options, "task_id", "group_index")
    branches: list[Plan] = []
    for member in members:
        nodes = _nodes(member, shared, leads)
        if isinstance(member, group):
            branches += nodes[0].branches  # Celery flattens a group in a group.
        elif nodes:
            branches.append(Plan(nodes))
    return PlanNode(GROUP, str(uuid4()), branches=branches)


def _map(signature: Signature, options: Options, leads: bool) -> PlanNode:
    """A group of one call for each item. Unlike a group's, its results are one value."""
    if isinstance(signature, chunks):
        members = _members(signature.group())
    else:
        name, items = signature.kwargs["task"]["task"], signature.kwargs["it"]
        spread = isinstance(signature, xstarmap)
        members = [Signature(name, one if spread else [one], immutable=True) for one in items]
    whole = PlanNode(
        GROUP,
        str(options.get("task_id") or uuid4()),
        options={"is_map": True, **calls.audience("a map", options)},
        branches=_group_of(members, _without(options, *_OF_THE_END, "link_error"), leads).branches,
    )
    return _with_followers(whole, options)


def _with_followers(node: PlanNode, options: Options) -> PlanNode:
    """The node with its callbacks (`link`) and errbacks (`link_error`)."""
    if not (options["link"] or options["link_error"]):
        return node
    return replace(
        node,
        callbacks=[plan_of([one], {}, leads=False) for one in options["link"]],
        errbacks=[_errback(one) for one in options["link_error"]],
    )


def is_called_inline(errback: Plan) -> bool:
    """Whether Celery would call this errback like a function, with the request and the error.

    It does so if the task has room for several more arguments. Any other gets a message with the
    failed task's id.
    """
    first, *rest = errback.nodes
    task = registry.find_task(first.task)
    checker = private.argument_checker(task)
    if rest or first.task == GROUP or checker is None or isinstance(checker, partial):
        return False
    if first.immutable:
        return not hasattr(task, "step_kind") and bool(arity_greater(checker, 1))
    try:
        return bool(arity_greater(partial(checker, *first.args, **first.kwargs), 1))
    except (TypeError, ValueError):
        return bool(arity_greater(checker, 1))


def _errback(signature: Signature) -> Plan:
    plan = plan_of([signature], {}, leads=False)
    task = registry.find_task(plan.nodes[0].task)
    if getattr(task, "step_kind", Kind.STEP) != Kind.STEP and is_called_inline(plan):
        raise Unsupported(
            f"The errback {plan.title} takes several arguments, so Celery would call it directly "
            "with the request and the error. Let it take only the failed task's id."
        )
    return plan


def _members(canvas: Any) -> list[Signature]:
    tasks = canvas.tasks if isinstance(canvas, private.Chain | group) else canvas
    return [maybe_signature(task) for task in ([tasks] if isinstance(tasks, dict) else tasks)]


def _without(options: Options, *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
