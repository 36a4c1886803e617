"""What `show` prints, drawn from its JSON. Each part says how much of it is left out."""

import shlex
from collections.abc import Iterator

from rich.console import RenderableType

from durable_agent.management import drawing, pages
from durable_agent.management.drawing import command, facts, heading, line, moment, state
from durable_agent.reports.documents import Document
from durable_agent.rules.states import TASK_KINDS
from durable_agent.runs.revising import ALL_PAID
from durable_agent.text import short_name, storable


def draw(shown: Document, *, tracebacks: bool) -> Iterator[RenderableType]:
    yield from pages.summary(shown)
    if shown["withheld"]:
        why = "were erased" if shown["erased_at"] else "need the permission view_payload"
        yield line(f"  Its payloads {why}, so they are left out.", "dim")
    yield from _next_commands(shown)
    yield from _input(shown["input"])
    yield from spend(shown)
    yield _title("Steps", shown, "steps")
    yield _steps(shown["steps"], shown["to_come"])
    if more := shown["totals"]["to_come"] - len(shown["to_come"]):
        yield line(f"  and {more:,} more that are not stored", "dim")
    yield from _errors(shown["steps"], tracebacks=tracebacks)
    if shown["superseded"]:
        yield _title("Superseded steps", shown, "superseded")
        yield _steps(shown["superseded"], [])
    yield from _children(shown)
    if shown["events"]:
        yield _title("Events not taken", shown, "events", "the oldest")
        yield facts((moment(one["at"]), one["name"]) for one in shown["events"])
    for part in ("operations", "approvals"):
        if shown["totals"][part] > len(shown[part]):
            yield _title(part.capitalize(), shown, part)
        for one in shown[part]:
            if part == "approvals":
                yield from pages.approval(one)
            else:
                yield from pages.operation(one, with_run=one["run"] != shown["id"])
    if shown["activity"]:
        yield _title("Activity", shown, "activity")
        yield facts((moment(one["at"]), pages.activity(one)) for one in shown["activity"])
    if not shown["withheld"]:
        yield from pages.result(shown)


def spend(shown: Document) -> Iterator[RenderableType]:
    own, saved, budget = shown["spend"], shown["saved"], shown["budget"]
    if own or budget:
        yield heading("Spend")
        yield facts(
            [
                ("this run", own["detail"] if own else "nothing of its own"),
                ("replays saved", saved and saved["detail"]),
                ("shared with", budget["run"] if budget and budget["run"] != shown["id"] else None),
                ("budget", budget and "\n".join(budget["detail"])),
            ]
        )


def _title(title: str, shown: Document, part: str, which: str = "the latest") -> RenderableType:
    listed, total = len(shown[part]), shown["totals"][part]
    cut = f": {which} {listed:,} of {total:,}. Raise --limit for more." if total > listed else ""
    return heading(title + cut)


def _next_commands(shown: Document) -> Iterator[RenderableType]:
    """Only those that would work, and that --user may run."""
    run, remedies = shown["id"], shown["remedies"]
    if shown["advice"]:
        yield facts([("next", " ".join(shown["advice"]))])
    if "budget" in remedies:
        yield command(f"budget {run} --usd DOLLARS --tokens N --calls N")
    if "notify" in remedies and (event := shown["awaited_event"]):
        yield command(f"notify {run} {shlex.quote(event)} --data JSON")
    if "revise" in remedies and (step := shown["sent_with_other_input"]):
        yield command(f"revise {run} --keep {shlex.quote(step)}")
        if "resolve" in remedies:
            yield command(f"revise {run} --resend {shlex.quote(step)} --user USER --note TEXT")
    elif "revise" in remedies and shown["changed_step"]:
        yield command(f"revise {run} --keep {ALL_PAID}")
    if "resume" in remedies:
        yield command(f"resume {run}")


def _input(given: Document | None) -> Iterator[RenderableType]:
    if given and (given["args"] or given["kwargs"]):
        is_one = len(given["args"]) == 1 and not given["kwargs"]
        yield heading("Input")
        yield pages.value("input", given["args"][0] if is_one else given)


def _steps(steps: list[Document], to_come: list[str]) -> RenderableType:
    rows = [
        (
            f"  {short_name(step['name'])}",
            step["kind"],
            state(step["state"], "kept" if step["kept"] else None),
            step["attempts"] if step["kind"] in TASK_KINDS else "",
            "" if step["seconds"] is None else f"{step['seconds']:.2f}",
            step["spend"]["detail"] if step["spend"] else "",
        )
        for step in steps
    ]
    unstored = line("not stored", "dim")
    rows += [(f"  {short_name(task)}", "", unstored, "", "", "") for task in to_come]
    headers = ["  name", "kind", "state", "attempts", "seconds", "spend"]
    if not any(step["spend"] for step in steps):
        return drawing.table(headers[:-1], [row[:-1] for row in rows], wraps="  name")
    drawn = drawing.table(headers, rows, wraps="  name")
    drawn.columns[-1].no_wrap = False
    return drawn


def _errors(steps: list[Document], *, tracebacks: bool) -> Iterator[RenderableType]:
    for step in steps:
        if step["wake_at"] and step["state"] == "pending":
            yield line(f"  {short_name(step['name'])} waits until {moment(step['wake_at'])}.")
    for step in steps:
        if step["unreadable"]:
            yield heading(f"Result of {short_name(step['name'])}")
            yield facts([("unreadable", step["unreadable"])])
        if error := step["error"] or step["earlier_error"]:
            title = "Error in {}" if step["error"] else "Earlier error in {}, which then succeeded"
            yield heading(title.format(short_name(step["name"])))
            trace = (error["traceback"] or "").rstrip()
            hint = "Add --verbosity 2 to see it." if trace else None
            raised = pages.error_text(error)
            yield facts([("raised", raised), ("traceback", trace if tracebacks else hint)])


def _children(shown: Document) -> Iterator[RenderableType]:
    if not (children := shown["children"]):
        return
    yield heading(f"Children: {drawing.tally(shown['children_by_state'])}")
    rows = [
        (f"  {one['id']}", state(one["state"], one["reason"]), storable(one["title"], 60))
        for one in children
    ]
    yield drawing.table(("  run", "state", "chain"), rows, wraps="chain")
    if (total := shown["totals"]["children"]) > len(children):
        yield line(f"  These are {len(children):,} of {total:,}, those that need a person first.")
        yield command(f"list --parent {shown['id']} --state STATE")
