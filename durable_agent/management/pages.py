"""A run and its parts for a person to read, drawn from their JSON so that the two agree."""

import shlex
from collections.abc import Iterator

from rich.console import RenderableType

from durable_agent import codec
from durable_agent.management import drawing
from durable_agent.management.drawing import command, data, facts, heading, line, moment, state
from durable_agent.reports.documents import Document
from durable_agent.rules import withdrawals
from durable_agent.rules.states import Action, ApprovalState, Reason, RunState
from durable_agent.text import short_name, storable

MAX_LEAVES = 50


def summary(shown: Document) -> Iterator[RenderableType]:
    yield line(f"Run {shown['id']}", "bold")
    yield facts(
        [
            ("title", shown["title"] if shown["title"] != shown["chain"] else None),
            ("chain", storable(shown["chain"], drawing.MAX_TITLE)),
            ("about", drawing.whom(shown)),
            ("state", state(shown["state"], shown["reason"])),
            ("because", shown["detail"]),
            ("but", shown["halted"]),
            ("error", error_text(shown["error"])),
            ("earlier error", error_text(shown["earlier_error"])),
            ("unreadable", shown["unreadable"]),
            ("key", shown["key"]),
            ("parent", shown["parent"]),
            ("version", shown["version"]),
            ("revision", shown["revision"] or None),
            ("labels", ", ".join(f"{name}={value}" for name, value in shown["labels"].items())),
            ("started", moment(shown["created_at"])),
            ("deadline", shown["deadline_at"] and moment(shown["deadline_at"])),
            ("ended", shown["finished_at"] and moment(shown["finished_at"])),
        ]
    )


def result(shown: Document) -> Iterator[RenderableType]:
    if shown["state"] == RunState.COMPLETED and not shown["unreadable"]:
        yield heading("Result")
        yield value("result", shown["result"])


def operation(shown: Document, *, with_run: bool) -> Iterator[RenderableType]:
    business_key = shown["business_key"]
    yield heading(f"Operation {shown['id']}")
    yield facts(
        [
            ("of the run", shown["run"] if with_run else None),
            ("call", f"{short_name(shown['step'])}, {shown['kind']}, channel {shown['channel']}"),
            ("state", state(shown["state"])),
            ("verdict", state(shown["verdict"])),
            ("safe action", shown["safe_action"]),
            ("dispute", shown["dispute_detail"]),
            ("payload", shown["payload_hash"]),
            ("business key", business_key and business_key["detail"]),
            ("shared with", "\n".join(shown["shared_with"])),
            ("attempts", "\n".join(map(_attempt, shown["attempts"])) or "none"),
            ("look for", "\n".join(map(_clue, shown["look_for"].items()))),
            ("provider key", shown["key"]["detail"]),
            ("effects", "\n".join(map(_effect, shown["effects"])) or "none known"),
            *shown["who_may"].items(),
            ("but", shown["halted"]),
            ("error", error_text(shown["error"])),
            *(("resolved", _decision(one)) for one in shown["resolutions"]),
        ]
    )
    yield from _next_commands(shown)


def _attempt(shown: Document) -> str:
    error = f" ({shown['error_type']})" if shown["error_type"] else ""
    when = f"{'recorded' if shown['presumed'] else 'begun'} {moment(shown['started_at'])}"
    return "\n   ".join([f"{shown['number']}: {shown['result']}{error}, {when}", *shown["notes"]])


def _clue(clue: tuple[str, str]) -> str:
    return ": ".join(clue).replace("\n", "\\n")


def _effect(shown: Document) -> str:
    lines = [shown["ref"].replace("\n", "\\n"), shown["detail"]]
    if undoing := shown["compensation"]:
        lines += [f"Its compensation is {undoing['state']}:", f"run {undoing['run']}"]
    return "\n   ".join(lines)


def _next_commands(shown: Document) -> Iterator[RenderableType]:
    signed = "--user USER --note TEXT"
    resolve = f"resolve {shown['id']} --attempt {shown['attempt']} {signed}"
    if shown["allowed"] and not shown["acceptable"]:
        yield line("  Resolving needs the permission resolve_operation. Ask somebody who has it.")
    elif others := [f"--{way}" for way in shown["acceptable"] if way != Action.HAPPENED]:
        ways = ", ".join(["--happened REF", *others[:-1]])
        yield line(f"  Check with the provider, then add {ways} or {others[-1]} to:")
        yield command(resolve)
        if ref := shown["expected_ref"]:
            yield line("  If you found it:")
            yield command(f"{resolve} --happened {shlex.quote(ref)}")
        elif (example := shown["result_example"]) not in (None, "null"):
            yield line("  If a later step uses its result, add one such as:")
            yield line(f"  --result {shlex.quote(example)}", "cyan")
    elif shown["dispute"] == Reason.DUPLICATE:
        yield line("  Undo each extra effect, then name the one that stays:")
        if shown["compensator"]:
            yield command(f"compensate {shown['id']} --effect REF {signed}")
        yield command(f"{resolve} --happened REF")
    elif shown["allowed"]:
        yield line("  To accept the effect, with --result JSON if the run needs another result:")
        yield command(f"{resolve} --happened REF")
    if shown["acceptable"] and shown["acceptable"] != shown["allowed"]:
        yield line("  It is too early for --resend: the last attempt may still land.")


def approval(shown: Document) -> Iterator[RenderableType]:
    score = "none" if shown["score"] is None else f"{shown['score']:g}"
    if shown["careful"]:
        score += ": careful review, which needs a note"
    yield heading(f"Approval {shown['id']}: {shown['title']}")
    is_held = shown["state"] == ApprovalState.HELD
    votes = sum(one["action"] == Action.APPROVE for one in shown["decisions"])
    if shown["unreadable"]:
        yield line(f"  Its content cannot be shown or approved. {shown['unreadable']}", "bold red")
    elif shown["content"] is not None:
        yield data("", {name: codec.decode(tree) for name, tree in shown["content"].items()})
        yield from (line(f"  {remark}") for remark in shown["remarks"])
    if shown["preview"] is not None:
        yield data("preview", codec.decode(shown["preview"]))
    yield drawing.BLANK
    yield facts(
        [
            ("state", state(shown["state"])),
            ("because", withdrawals.HELD if is_held else shown["void_because"]),
            ("send", shown["send"] and drawing.send(shown["send"])),
            ("score", score if shown["operation"] else None),
            ("quorum", f"{votes} of {shown['quorum']}" if shown["quorum"] > 1 else None),
            ("expires", shown["expires_at"] and moment(shown["expires_at"])),
            *(("decided", _decision(one)) for one in shown["decisions"]),
            ("digest", shown["digest"]),
        ]
    )
    if shown["state"] == ApprovalState.PENDING:
        note = " --note TEXT" if shown["careful"] else ""
        if shown["digest"]:
            yield command(f"approve {shown['id']} --user USER{note} --digest {shown['digest']}")
        yield command(f"reject {shown['id']} --user USER --note TEXT")


def value(name: str, tree: codec.Tree) -> RenderableType:
    plain = codec.decode(tree)
    return data("" if plain and isinstance(plain, dict) else name, plain, most=MAX_LEAVES)


def activity(shown: Document) -> str:
    said = f"{shown['action']} by {shown['user'] or 'a program'}"
    if shown["action"] == "error":
        said = "error in the site's code"
    return f"{said}: {shown['subject']}" if shown["subject"] else said


def _decision(shown: Document) -> str:
    said = f"{shown['action']} by {shown['user']}, {moment(shown['at'])}"
    return f"{said}: {shown['note']}" if shown["note"] else said


def error_text(shown: Document | None) -> str | None:
    return ": ".join(filter(None, [shown["type"], shown["message"]])) if shown else None
