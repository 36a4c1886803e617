"""Whom and what runs concern, in a form that an index finds even under encryption."""

from collections.abc import Iterable
from typing import Self
from uuid import UUID

from django.db import models
from django.db.models import Q

from durable_agent.codec import cipher, columns
from durable_agent.errors import Unreadable
from durable_agent.models.base import Manager, Table, choices
from durable_agent.models.fields import PrivateText
from durable_agent.rules.identifiers import NAMING, About, IdentifierKind, normalized, texts_of


class IdentifierQuerySet(models.QuerySet["Identifier"]):
    def matching(self, texts: Iterable[str]) -> Self:
        """Those equal to one of the texts, whichever key they were stored under, or none.

        Raises `Unreadable` if any row is under a key that this process lacks. That row might be a
        match, and an erasure that missed it would report success.
        """
        keys = ["", *cipher.key_ids()]
        _require_only(keys, self.db)
        wanted = [normalized(text) for text in texts]
        under_each = (
            Q(key_id=key, digest__in=[cipher.digest(text, key) for text in wanted]) for key in keys
        )
        return self.filter(Q(*under_each, _connector=Q.OR))

    def naming(self, about: About) -> Self:
        """Those that say that a run concerns one of these."""
        return self.matching(texts_of(about)).filter(kind__in=NAMING)


IdentifierManager = Manager.from_queryset(IdentifierQuerySet)


class Identifier(Table):
    """A run's title, whom or what it concerns, or a provider's id. The text is a payload.

    With `ENCRYPTION_KEYS` the digest is keyed, so a copy of the database cannot confirm a guess.
    """

    id = models.BigAutoField(primary_key=True)
    # No constraint: a row is only ever written with its run, or under the lock on that.
    run = models.ForeignKey(
        "durable_agent.Run", models.CASCADE, related_name="identifiers", db_constraint=False
    )
    operation_id = models.UUIDField(null=True, help_text="Empty if it is of the whole run.")
    kind = models.CharField(max_length=16, choices=choices(IdentifierKind))
    text = PrivateText(help_text="As it was given.")
    key_id = models.CharField(
        max_length=cipher.ID_LENGTH, blank=True, help_text="Of the digest's key, if it has one."
    )
    digest = models.CharField(max_length=32, help_text="Of the normalized text.")

    objects = IdentifierManager()  # type: ignore[misc]

    class Meta:
        default_permissions = ()
        indexes = [
            models.Index(fields=["key_id", "digest", "run"], name="durable_identifier_digest")
        ]

    def __str__(self) -> str:
        return f"identifier {self.pk}"

    @classmethod
    def of(cls, run_id: UUID, kind: str, text: str, operation_id: UUID | None = None) -> Self:
        return cls.unsaved(
            run_id=run_id, operation_id=operation_id, kind=kind, text=text, **cls.hashed(text)
        )

    @staticmethod
    def hashed(text: str) -> dict[str, str]:
        """The columns by which this text is found, under the key that also seals it."""
        key = next(iter(cipher.key_ids()), "")
        return {"key_id": key, "digest": cipher.digest(normalized(text), key)}

    def copy_for(self, run_id: UUID) -> Self:
        """A text that this process cannot open is copied as it is, with its digest."""
        anew = {} if isinstance(self.text, columns.Locked) else self.hashed(self.text)
        return self.unsaved(**{**self.columns(), "run_id": run_id, **anew})


def _require_only(keys: list[str], alias: str) -> None:
    """Hop through the index from each key in use to the next, so that few rows are read."""
    in_use = Identifier.objects.using(alias).order_by("key_id").values_list("key_id", flat=True)
    key: str | None = ""
    while key := in_use.filter(key_id__gt=key).first():
        if key not in keys:
            raise Unreadable(
                f"Some runs' titles and identifiers are stored under the key {key}, which this "
                "process lacks, so it cannot search them. Add that key to "
                "DURABLE_AGENT['ENCRYPTION_KEYS']."
            )
