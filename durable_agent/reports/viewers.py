"""What one person may be shown: which runs, which parts of them, and whether their payloads."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar, cast
from uuid import UUID

from django.db.models import QuerySet
from django.utils.functional import cached_property

from durable_agent import access, db
from durable_agent.models import Operation, Run, visibility
from durable_agent.reports.fleet import Fleet
from durable_agent.rules.permissions import VIEW_PAYLOAD

R = TypeVar("R", bound=QuerySet[Any])

ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True)
class Viewer:
    """A user, and what they may be shown. With no user, as in a shell, that is everything."""

    user: Any = None
    #: The names of the models whose pages this user may not open.
    barred: frozenset[str] = frozenset()
    #: Set by `of()` for an erased run, whose payloads nobody sees.
    is_run_erased: bool = False

    @cached_property
    def sees_payloads(self) -> bool:
        return not self.is_run_erased and (self.user is None or self.user.has_perm(VIEW_PAYLOAD))

    def may(self, permission: str) -> bool:
        return access.why_not(self.user, permission) is None

    @cached_property
    def is_limited(self) -> bool:
        return visibility.is_limited(self.user)

    @property
    def fleet(self) -> Fleet:
        """The workers as they were when this viewer first asked, so that a list asks only once."""
        # ANYONE lasts as long as the process, so it asks each time.
        return Fleet() if self is ANYONE else self._fleet

    @cached_property
    def _fleet(self) -> Fleet:
        return Fleet()

    @property
    def withheld(self) -> str | None:
        """Why no payloads are shown."""
        if self.is_run_erased:
            return "erased"
        return None if self.sees_payloads else "not_permitted"

    def of(self, run: Run) -> Self:
        """This viewer on the run's pages. If it is erased, the placeholders are not shown."""
        return replace(self, is_run_erased=True) if run.erased_at else self

    def title_of(self, run: Run) -> str:
        """A title may name a customer, so a viewer who sees no payloads gets the tasks' names."""
        return run.title if self.sees_payloads else run.chain

    def limit(self, rows: R, run: str = "run_id") -> R:
        """Those of `rows` whose run this viewer may see. `run` is the path to a row's run."""
        return cast(R, visibility.limit(rows, self.user, run)) if self.is_limited else rows

    def sees(self, run_id: UUID) -> bool:
        return not self.is_limited or visibility.runs(self.user).filter(pk=run_id).exists()

    def without_hidden_ids(self, text: str) -> str:
        """Blank the ids of hidden runs and operations, which keys and results may contain."""
        if not self.is_limited:
            return text
        hidden: set[str] = set()
        for batch in db.chunks(list(set(ID.findall(text)))):
            for rows in (Run.objects.filter(pk__in=batch), Operation.objects.filter(pk__in=batch)):
                seen: QuerySet[Any, Any] = self.limit(rows).values("pk")
                hidden.update(map(str, rows.exclude(pk__in=seen).values_list("pk", flat=True)))
        return ID.sub(lambda found: "(hidden)" if found[0] in hidden else found[0], text)


ANYONE = Viewer()
