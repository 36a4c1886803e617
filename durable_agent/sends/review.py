"""What a send's options say about its content: who reviews it, how well it scores, how it looks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from django.contrib.auth import get_user_model

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.errors import InvalidValue
from durable_agent.evidence.hashes import approval_digest
from durable_agent.models import Approval, Operation, Run
from durable_agent.rules import causes
from durable_agent.rules.causes import Stop
from durable_agent.rules.gate import valid_score
from durable_agent.rules.people import Person
from durable_agent.rules.policies import STARTER, UNSCORED, Review, seconds
from durable_agent.steps import context, option_errors
from durable_agent.steps.spec import StepSpec
from durable_agent.text import short_name

Arguments: TypeAlias = Mapping[str, Tree]


class Score(NamedTuple):
    value: float | None = None
    has_failed: bool = False

    def is_doubtful(self, review: Review) -> bool:
        return self.has_failed or (self.value is not None and self.value < review.careful_below)


@dataclass(frozen=True)
class ReviewRequest:
    """What a reviewer is to see, and the rules for deciding on it."""

    arguments: Arguments
    preview: Tree
    score: Score
    review: Review
    title: str | None
    recipients: Sequence[str] = ()  # Set only after an edit, which may have changed them.

    @property
    def lifetime(self) -> float | None:
        return None if self.review.expires is None else seconds(self.review.expires)

    @property
    def expires_at_once(self) -> bool:
        return self.lifetime == 0

    def title_for(self, operation: Operation) -> str:
        return self.title or short_name(operation.step_name)

    def digest(self, operation: Operation) -> str:
        return approval_digest(operation.payload.salt, operation.task, self.arguments, self.preview)

    def wait(self, operation: Operation) -> Stop:
        return causes.APPROVAL(title=self.title_for(operation)).for_seconds(self.lifetime)


def request(spec: StepSpec, payload: Arguments) -> ReviewRequest:
    review = policy(spec, payload) or Review()
    return ReviewRequest(payload, preview(spec, payload), score(spec, payload), review, spec.title)


def policy(spec: StepSpec, payload: Arguments) -> Review | None:
    review = spec.ask(spec.review, payload) if callable(spec.review) else spec.review
    if review is not None and not isinstance(review, Review):
        raise InvalidValue(
            f"review= of {spec.types.task} gave a {type(review).__name__}. Give a Review or None."
        )
    if review and callable(review.who):
        return replace(review, who=partial(_ask_who, review.who, spec.types.task))
    return review


def lacks_its_starter(review: Review, run: Run) -> bool:
    """Whether the review asks the starter of a run that has none.

    Nobody could ever decide such a review, so neither the gate nor an edit opens it.
    """
    return review.who == STARTER and run.started_by_id is None


def is_met(review: Review, approval: Approval, run: Run, approvers: Sequence[Person]) -> bool:
    """Whether the votes on `approval` would also have been enough under this review."""
    ids = {one.id for one in approvers}
    if review.exclude_starter:
        ids.discard(str(run.started_by_id))
    who = review.who
    if who == approval.permission:
        return len(ids) >= review.quorum
    if who == STARTER:
        return str(run.started_by_id) in ids
    users = get_user_model()._default_manager.filter(pk__in=ids)
    entitled = [one for one in users if (who(one, run) if callable(who) else one.has_perm(who))]
    return len(entitled) >= review.quorum


def preview(spec: StepSpec, payload: Arguments) -> Tree:
    if spec.preview is None:
        return None
    what = f"The preview of {spec.types.task}"
    tree = codec.bare(codec.encode(spec.ask(spec.preview, payload), what))
    codec.check_size(tree, what)
    return tree


def score(spec: StepSpec, payload: Arguments) -> Score:
    """Call `score=`. If it raises or gives no number, the send gets a careful review."""
    if spec.score is None:
        return Score()
    source, step = f"score= of {spec.types.task}", context.active()
    assert step is not None
    try:
        given = spec.ask(spec.score, payload)
    except Exception as error:
        option_errors.report(step.run_id, source, error)
        return Score(has_failed=True)
    if given is UNSCORED:
        return Score()
    if (value := valid_score(given)) is None:
        option_errors.report_finding(step.run_id, f"{source} gave no number from 0 to 1")
    return Score(value, has_failed=value is None)


def _ask_who(who: Callable[[Any, Any], bool], task: str, user: Any, run: Run) -> bool:
    """Call `who=`. An error lets nobody decide, so it is reported for the run to show."""
    try:
        return who(user, run)
    except Exception as error:
        option_errors.report(run.id, f"who= of the review of {task}", error)
        raise
