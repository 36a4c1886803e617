"""The ledger of paid calls and sends. It holds ids and hashes; content stays in `Payload`."""

from collections.abc import Iterable
from uuid import UUID

from django.db import models
from django.db.models import Q

from durable_agent.evidence.verdicts import AttemptFacts, Verdict, judge
from durable_agent.models import indexes
from durable_agent.models.base import Manager, Table, choices, new_id
from durable_agent.models.querysets import OperationQuerySet
from durable_agent.models.runs import Run
from durable_agent.rules import recovery
from durable_agent.rules.states import DISPUTES, IN_LEDGER, Kind, OperationState, Outcome, Presumed
from durable_agent.text import short_name

OperationManager = Manager.from_queryset(OperationQuerySet)


class Operation(Table):
    """One intended effect: a paid call or a send, however many attempts it takes.

    A workflow's `approval()` has one too, to hold its content and receipts. It has no attempts.

    Attributes:
        id (UUID): The primary key, which is also its first idempotency key.
        run (Run): The run that opened it.
        step_name (str): The name of its step.
        task (str): The full name of its task.
        kind (str): `paid`, `send` or `approval`.
        channel (str): The name under which it is paused.
        state (str): One of the states of an operation.
        dispute (str): `duplicate`, `wrong_outcome` or `key_conflict`, or an empty string.
        is_partial (bool): Whether its mail was accepted for only some of the recipients.
        attempt_count (int): The number of its last attempt, which `resolve` needs.
        payload_hash (str): The hash of its arguments, as its receipts give it.
        created_at (datetime): When it was opened.
        attempts (Manager[Attempt]): Its attempts, in order.
        observations (Manager[Observation]): The evidence of what happened, in order.
        approvals (Manager[Approval]): Its approvals.
        decisions (Manager[Decision]): What people decided about it and its approvals.
        receipts (Manager[Receipt]): Its receipts.
        steps (Manager[Step]): Its step, and those of other runs that reached its business key.
    """

    id = models.UUIDField(primary_key=True, default=new_id, editable=False)
    run = models.ForeignKey(Run, models.CASCADE, related_name="operations")
    step_name = models.TextField()
    task = models.TextField()
    kind = models.CharField(max_length=8, choices=choices([*IN_LEDGER, Kind.APPROVAL]))
    channel = models.TextField()
    key_hash = models.CharField(max_length=64, blank=True, help_text="Of its business key.")
    held_key = models.CharField(max_length=64, null=True, help_text="The same, until released.")
    payload_hash = models.CharField(max_length=64)
    state = models.CharField(max_length=16, choices=choices(OperationState))
    attempt_count = models.PositiveIntegerField(default=0)
    cleared_count = models.PositiveIntegerField(
        default=0, help_text="This many attempts are known to have had no effect."
    )
    restarted_count = models.PositiveIntegerField(
        default=0, help_text="After this many attempts, a person gave it a fresh count of tries."
    )
    dispute = models.CharField(max_length=16, choices=choices(DISPUTES), blank=True)
    accepted_effects = models.PositiveIntegerField(
        default=0, help_text="How many effects it had when a person last vouched for it."
    )
    paid_again = models.PositiveIntegerField(
        default=0, db_default=0, help_text="How many unknown outcomes `repeat_unknown` repeated."
    )
    is_partial = models.BooleanField(
        default=False, db_default=False, help_text="Some of its recipients were refused."
    )
    revision = models.PositiveIntegerField(default=0, help_text="Counts every change.")
    recoverable = models.BooleanField(
        default=False, help_text="If the last attempt is lost, a worker may go on with no person."
    )
    deadline = models.DateTimeField(null=True, help_text="Of the last attempt.")
    created_at = models.DateTimeField()

    objects = OperationManager()  # type: ignore[misc]

    class Meta:
        default_permissions = ("view",)
        permissions = [
            ("resolve_operation", "Can resolve an unknown outcome"),
            ("compensate_operation", "Can start a compensation"),
        ]
        indexes = indexes.OPERATION
        constraints = [
            models.UniqueConstraint(fields=["held_key"], name="durable_operation_one_for_each_key"),
            models.CheckConstraint(
                condition=~Q(state="in_flight") | Q(deadline__isnull=False),
                name="durable_operation_flies_with_deadline",
            ),
        ]

    def __str__(self) -> str:
        return f"{short_name(self.step_name)} ({self.id})"

    @classmethod
    def with_key(cls, idempotency_key: UUID) -> "models.QuerySet[Operation]":
        """The operation that has this among its idempotency keys, if there is one."""
        ids = [recovery.idempotency_key(idempotency_key, n) for n in range(recovery.MAX_KEYS)]
        return cls.objects.filter(pk__in=ids)

    @property
    def effect_names(self) -> dict[str, str]:
        return effect_names(self.observations.all())

    @property
    def effects(self) -> list[str]:
        """The provider's distinct ids for what happened. An id that is not known has a stand-in."""
        return list(dict.fromkeys(self.effect_names.values()))

    @property
    def verdict(self) -> Verdict:
        """What the evidence says. For many rows, prefetch `attempts` and `observations`.

        It is `healthy` for one effect, `duplicate` for more, `no_effect`, `uncertain` or
        `key_conflict`.
        """
        seen = self.observations.all()
        return judge(
            [AttemptFacts(a.payload_hash, a.result, a.started_at) for a in self.attempts.all()],
            self.effects,
            [one.observed_at for one in seen if one.kind == Observation.ABSENCE],
        )


class Attempt(Table):
    """One call of an operation. It is committed before the call is made.

    Attributes:
        operation (Operation): What it was an attempt at.
        number (int): Its number, from 1.
        error_type (str): The name of the class that the body raised, if it did.
        started_at (datetime): When it began.
        deadline (datetime): When its `timeout` ends.
        settles_at (datetime): Until when the call may still take effect.
    """

    KEY = ("operation_id", "number")

    operation = models.ForeignKey(
        Operation, models.CASCADE, related_name="attempts", db_index=False
    )
    number = models.PositiveIntegerField()
    payload_hash = models.CharField(max_length=64)
    channel_hash = models.CharField(max_length=16)
    lease_token = models.UUIDField()
    presumed = models.CharField(max_length=8, choices=choices(Presumed), blank=True)
    key_number = models.PositiveSmallIntegerField(
        default=0, db_default=0, help_text="Which of its operation's idempotency keys it carried."
    )
    key_scope = models.TextField(blank=True, help_text="Where the provider honours its key.")
    key_expires_at = models.DateTimeField(null=True)
    clearance_json = models.TextField(help_text="The approvers, and what the gate found.")
    started_at = models.DateTimeField()
    deadline = models.DateTimeField()
    settles_at = models.DateTimeField(help_text="Until then the call may still land.")
    lost_at = models.DateTimeField(null=True, help_text="When its lease or its time ran out.")
    reported = models.CharField(
        max_length=16, choices=choices(Outcome), blank=True, help_text="By its own worker."
    )
    reported_at = models.DateTimeField(null=True)
    error_type = models.TextField(blank=True)
    is_outage = models.BooleanField(
        default=False, db_default=False, help_text="Its error says that the provider is away."
    )
    is_risky_probe = models.BooleanField(
        default=False, db_default=False, help_text="Made in an outage, with a doubt at stake."
    )

    class Meta:
        default_permissions = ()
        ordering = ["operation_id", "number"]
        indexes = indexes.ATTEMPT
        constraints = [
            models.UniqueConstraint(fields=["operation", "number"], name="durable_attempt_number")
        ]

    def __str__(self) -> str:
        return f"attempt {self.number} of {self.operation_id}"

    @property
    def idempotency_key(self) -> str:
        """The idempotency key that its body was given."""
        return str(recovery.idempotency_key(self.operation_id, self.key_number))

    @property
    def result(self) -> str:
        """`in_flight`, `success`, `not_sent`, `refused`, `key_conflict` or `unknown`."""
        return self.reported or (Outcome.UNKNOWN if self.lost_at else Outcome.IN_FLIGHT)


class Observation(Table):
    """Evidence that an effect exists, or that the attempts so far had none. It never changes.

    Attributes:
        operation (Operation): What it is evidence about.
        attempt_number (int): The attempt that it speaks of.
        kind (str): `effect` or `absence`.
        ref (str): The provider's id for the effect.
        is_stand_in (bool): Whether `ref` is made up, because the provider's id is not known.
        source (str): `worker`, `person`, `lookup`, or `outside` for a call of `observe`.
        observed_at (datetime): When it was recorded.
    """

    EFFECT, ABSENCE = "effect", "absence"
    WORKER, PERSON, LOOKUP, OUTSIDE = "worker", "person", "lookup", "outside"

    operation = models.ForeignKey(Operation, models.CASCADE, related_name="observations")
    attempt_number = models.PositiveIntegerField()
    kind = models.CharField(max_length=8, choices=choices([EFFECT, ABSENCE]))
    ref = models.TextField(blank=True, help_text="The provider's id for the effect.")
    is_stand_in = models.BooleanField(default=False, help_text="We made the ref up, lacking one.")
    source = models.CharField(max_length=8, choices=choices([WORKER, PERSON, LOOKUP, OUTSIDE]))
    observed_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
        ordering = ["id"]
        indexes = indexes.OBSERVATION

    def __str__(self) -> str:
        return f"{self.kind} {self.ref}".strip()


def effect_names(observations: Iterable[Observation]) -> dict[str, str]:
    """Each observed ref, and the id that it stands for: a stand-in yields to a real id."""
    seen = [one for one in observations if one.kind == Observation.EFFECT]
    real = list(dict.fromkeys(one.ref for one in seen if not one.is_stand_in))
    stand_ins = list(dict.fromkeys(one.ref for one in seen if one.is_stand_in))
    return {ref: ref for ref in real + stand_ins} | dict(zip(stand_ins, real, strict=False))


def is_absent_by_lookup(observations: Iterable[Observation]) -> bool:
    """Whether the last word that there was no effect is a lookup's, and not a person's."""
    sources = [one.source for one in observations if one.kind == Observation.ABSENCE]
    return sources[-1:] == [Observation.LOOKUP]
