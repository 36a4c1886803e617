"""The `AsyncResult` that the starter of a run holds."""

from functools import cache, partial
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from celery import Celery
from celery.backends.base import Backend
from celery.result import AsyncResult

from durable_agent.celery import event_loops
from durable_agent.errors import Unsupported

R_co = TypeVar("R_co", covariant=True)


class RunResult(AsyncResult, Generic[R_co]):
    """What `.delay()` returns. It reads the result backend, as any `AsyncResult` does."""

    if TYPE_CHECKING:

        def get(self, timeout: float | None = None, *args: Any, **kwargs: Any) -> R_co: ...

    def revoke(self, *args: Any, **kwargs: Any) -> None:
        """Cancel the run. If there is none yet, its message may still be on the way."""
        from durable_agent.runs import steering

        if not event_loops.blocking(partial(steering.revoke, [self.id])):
            super().revoke(*args, **kwargs)

    def iterdeps(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse `collect()`, `graph` and `get_leaf()`, which all come here."""
        raise Unsupported(
            f"The result {self.id} is a run's, which keeps no trail of the tasks that it started. "
            "Return their ids, or start them with parallel()."
        )


class LocalResult(RunResult[Any]):
    """What `.apply()` returns. It reads the run itself, since eager results are not stored."""

    def get(self, *args: Any, **kwargs: Any) -> Any:
        """Like an eager result, it may be read inside a task."""
        from durable_agent.celery import results

        event_loops.blocking(partial(results.refuse_to_wait_for_own_commit, self.id))
        kwargs.setdefault("disable_sync_subtasks", not self.ready())
        return super().get(*args, **kwargs)


@cache
def backend_of_runs(app: Celery) -> Backend:
    from durable_agent.celery import results

    return results.RunBackend(app, max_cached_results=-1)
