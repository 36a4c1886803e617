"""The content of operations, which the ledger itself never holds."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import TypeAlias

from django.db import models

from durable_agent import codec
from durable_agent.codec import columns, deltas
from durable_agent.errors import Unreadable
from durable_agent.evidence.hashes import payload_hash
from durable_agent.models.base import Table
from durable_agent.models.fields import HasError, PrivateJSON, PrivateText
from durable_agent.models.ledger import Operation

PartsOf: TypeAlias = Callable[[int], Sequence[deltas.Part]]


class Payload(HasError, Table):
    """What an operation sends and what came back: the part that may hold personal data."""

    operation = models.OneToOneField(Operation, models.CASCADE, primary_key=True)
    salt = PrivateText()
    arguments_json = PrivateJSON()  # An object, or a list of `deltas.Part`. Read `arguments`.
    position = models.PositiveIntegerField(
        null=True, help_text="Of its step, if later payloads of the run may copy from it."
    )
    volatile = models.JSONField(default=list, help_text="Arguments outside the payload hash.")
    original_hash = models.CharField(max_length=64, help_text="The payload hash before any edit.")
    result_json = PrivateJSON(null=True)
    error_json = PrivateJSON(null=True)

    whole: tuple[str, str] | None = None  # An `arguments_json`, and the text that it stands for.
    fresh_parts: Sequence[deltas.Part] = ()  # From when it is built until its row is committed.

    class Meta:
        default_permissions = ()
        permissions = [("view_payload", "Can see inputs, results and error messages")]

    def __str__(self) -> str:
        return f"payload of {self.operation_id}"

    @property
    def arguments(self) -> dict[str, codec.Tree]:
        return dict(json.loads(self.arguments_text))

    @property
    def arguments_text(self) -> str:
        """The arguments as JSON. If some are copies, the first reading makes one query."""
        if self.whole and self.whole[0] == self.arguments_json:
            return self.whole[1]
        text = columns.json_of(self.arguments_json)
        return self._join(self._parts_up_to()) if text.startswith("[") else text

    @property
    def shown_arguments(self) -> str:
        """For a page: arguments that cannot be read are shown as the reason for that."""
        try:
            return self.arguments_text
        except Unreadable as error:
            return columns.Locked.of(self.arguments_json, error)

    @staticmethod
    def read_together(payloads: Iterable["Payload"]) -> None:
        """Load the arguments of many payloads with one query for each run, and not one for each."""
        copying = {one.pk: one for one in payloads if one.position is not None}
        by_run = defaultdict(list)
        for pk, run_id in Operation.objects.filter(pk__in=copying).values_list("pk", "run"):
            by_run[run_id].append(copying[pk])
        for own in by_run.values():
            parts_of = max(own, key=lambda one: one.position or 0)._parts_up_to()
            for payload in own:
                with suppress(Unreadable):  # It is raised when that one is read.
                    payload._join(parts_of)

    def _parts_up_to(self) -> PartsOf:
        run = Operation.objects.filter(pk=self.pk).values("run")[:1]
        rows = Payload.objects.filter(operation__run=models.Subquery(run))
        return parts_by_position(rows.filter(position__lte=self.position or 0))[1]

    def _join(self, parts_of: PartsOf) -> str:
        position = self.position or 0
        text = deltas.join(parts_of, position, 0, deltas.length(parts_of(position)))
        self.whole = self.arguments_json, text
        return text

    @property
    def is_erased(self) -> bool:
        return self.arguments_json == codec.ERASED

    def hash_of(self, arguments: Mapping[str, codec.Tree]) -> str:
        """A payload with no notes, as all were in version 0.1.0, is compared without them.

        Otherwise a business key from before the upgrade would no longer match its own payload.
        """
        if codec.has_notes(codec.canonical(arguments)) and not codec.has_notes(self.arguments_text):
            arguments = {name: codec.bare(tree) for name, tree in arguments.items()}
        return payload_hash(self.salt, arguments, self.volatile)


def parts_by_position(payloads: models.QuerySet[Payload]) -> tuple[list[int], PartsOf]:
    """The positions of one run's payloads, and their parts. A file is read only if it is needed."""
    stored = dict(payloads.exclude(position=None).values_list("position", "arguments_json"))

    @cache
    def parts_of(position: int) -> Sequence[deltas.Part]:
        if position not in stored:
            raise deltas.broken()
        text = columns.json_of(stored[position])
        return list(json.loads(text)) if text.startswith("[") else [text]

    return sorted(position for position in stored if position is not None), parts_of
