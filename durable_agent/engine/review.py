"""What a send's options say about its content: who reviews it, how well it scores, how it looks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import UUID

from django.contrib.auth import get_user_model

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.engine import context, option_errors
from durable_agent.engine.spec import StepSpec
from durable_agent.errors import InvalidValue
from durable_agent.models import Approval, Run
from durable_agent.rules.gate import valid_score
from durable_agent.rules.policies import UNSCORED, Review
from durable_agent.store.approvals import Request
from durable_agent.store.receipts import Person

Payload = Mapping[str, Tree]


def policy(spec: StepSpec, payload: Payload) -> Review | None:
    review = spec.ask(spec.review, payload) if callable(spec.review) else spec.review
    if review is not None and not isinstance(review, Review):
        raise InvalidValue(
            f"review= of {spec.types.task} gave a {type(review).__name__}. Give a Review or None."
        )
    if review and callable(review.who):
        return replace(review, who=partial(_ask_who, review.who, spec.types.task))
    return review


def _ask_who(who: Callable[[Any, Any], bool], task: str, user: Any, run: Run) -> bool:
    """An error lets nobody decide, so the run would wait with no word of why."""
    try:
        return who(user, run)
    except Exception as error:
        option_errors.report(run.id, f"who= of the review of {task}", error)
        raise


def is_met(review: Review, approval: Approval, voters: Sequence[Person]) -> bool:
    """Whether the votes on `approval` would also have been enough under this review."""
    run, ids = approval.run, {one.id for one in voters}
    if review.exclude_starter:
        ids.discard(str(run.started_by_id))
    who = review.who
    if who == approval.permission:
        return len(ids) >= review.quorum
    users = get_user_model()._default_manager.filter(pk__in=ids)
    entitled = [one for one in users if (who(one, run) if callable(who) else one.has_perm(who))]
    return len(entitled) >= review.quorum


def preview(spec: StepSpec, payload: Payload) -> Tree:
    what = f"The preview of {spec.types.task}"
    tree = codec.bare(codec.encode(spec.ask(spec.preview, payload), what)) if spec.preview else None
    codec.check_size(tree, what)
    return tree


def is_doubtful(spec: StepSpec, payload: Payload) -> bool:
    """A low or failed score asks for a person even where review is waived."""
    _, careful = _score(spec, payload, Review())
    return careful


def request(spec: StepSpec, payload: Payload, review: Review | None) -> Request:
    review = review or Review()
    score, careful = _score(spec, payload, review)
    return Request(payload, preview(spec, payload), score, careful, review, spec.title)


def _score(spec: StepSpec, payload: Payload, review: Review) -> tuple[float | None, bool]:
    """The score, and whether it calls for careful review."""
    source = f"score= of {spec.types.task}"
    try:
        given = spec.ask(spec.score, payload) if spec.score else UNSCORED
    except Exception as error:
        option_errors.report(_run_id(), source, error)
        return None, True
    if given is UNSCORED:
        return None, False
    if (score := valid_score(given)) is None:
        option_errors.report_finding(_run_id(), f"{source} gave no number from 0 to 1")
    return score, score is None or score < review.careful_below


def _run_id() -> UUID:
    step = context.active()
    assert step is not None
    return step.run_id
