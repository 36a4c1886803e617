"""For `status`: the code that unfinished runs still need."""

from collections import Counter, defaultdict

from django.db.models import Count, Q

from durable_agent.management import lookup
from durable_agent.models import Run
from durable_agent.reports import stopped_at
from durable_agent.reports.documents import Document
from durable_agent.reports.viewers import Viewer
from durable_agent.rules import causes
from durable_agent.rules.states import Kind, Reason, RunState
from durable_agent.steps.spec import find_spec
from durable_agent.text import short_name


def versions(viewer: Viewer) -> list[Document]:
    """Count the runs of each version of each workflow.

    Failed runs are counted apart: they do not move by themselves, but `resume` would need their
    code.
    """
    workflows = [
        name
        for name in lookup.task_names()
        if (spec := find_spec(name)) and spec.kind == Kind.WORKFLOW
    ]
    live = Run.objects.unfinished_or_failed()
    groups = (
        viewer.limit(live)
        .values_list("task", "chain", "version")
        .annotate(
            in_flight=Count("pk", filter=Q(finished_at=None)),
            failed=Count("pk", filter=Q(state=RunState.FAILED)),
        )
    )
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for task, chain, version, in_flight, failed in groups:
        if (names := _workflows_in(task, chain, workflows)) or version:
            counts[" | ".join(names) or chain, version].update(in_flight=in_flight, failed=failed)
    return [
        {"workflow": workflow, "version": version or None, **numbers}
        for (workflow, version), numbers in sorted(counts.items())
    ]


def unknown_tasks(viewer: Viewer) -> list[Document]:
    waiting = Run.objects.filter(state=RunState.WAITING, reason=Reason.UNKNOWN_TASK)
    lacking = map(_lacking, viewer.limit(waiting).only("cause", "cause_params"))
    return [
        {"task": task, **({"version": version} if version else {}), "runs": number}
        for (task, version), number in sorted(Counter(filter(None, lacking)).items())
    ]


def _lacking(run: Run) -> tuple[str, str] | None:
    """The task that the worker lacked, and its version if the worker had an older one."""
    if (stop := run.stop) and stop.cause is causes.NEWER_VERSION:
        return stop.params["task"], stop.params["version"]
    return (task, "") if (task := stopped_at.unknown_task(run)) else None


def _workflows_in(first: str, chain: str, workflows: list[str]) -> list[str]:
    """Return the workflows in a run's chain.

    The later tasks are matched by their short names in `Run.chain`, to avoid loading a large plan.
    """
    later = chain.split(" | ")[1:]
    return [name for name in workflows if name == first or short_name(name) in later]
