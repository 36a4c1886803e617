"""`verify FILE`: exported receipts, and a disclosure, checked with nothing but public keys."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import IO, Any

from rich.console import RenderableType

from durable_agent.errors import InvalidValue
from durable_agent.evidence import disclosures, keys, lines
from durable_agent.evidence.chains import Chains
from durable_agent.evidence.disclosures import Disclosure
from durable_agent.evidence.receipts import Statement
from durable_agent.management.drawing import facts, heading, line
from durable_agent.management.output import Report
from durable_agent.management.streams import opened, plain
from durable_agent.text import count

FILE_HELP = "The output of `export receipts`, or - for standard input."
KEYS_HELP = "The public keys to trust, in PEM form: the output of `export keys`."

MAX_LISTED = 100
MAX_KEYS = 1_000_000  # Characters, as is the next.
MAX_DISCLOSURE = 100_000_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--disclosure",
        metavar="FILE",
        help="Check too that this output of `export disclosure` is what was approved and sent.",
    )
    parser.add_argument(
        "--require-closed", action="store_true", help="Fail if a run lacks its closing receipt."
    )


def read_keys(path: str) -> keys.Keys:
    with opened(path) as file:
        return keys.from_pem(_whole(file, MAX_KEYS))


def report(options: Namespace, trusted: keys.Keys) -> Report:
    disclosure = _read_disclosure(options.disclosure) if options.disclosure is not None else None
    chains, about_it = Chains(trusted), []
    found: dict[str, Any] = {"receipts": 0, "failed_receipts": 0, "problems": []}
    with opened(options.file) as file:
        for number, statement, problem in chains.check(lines.numbered(file)):
            found["receipts"] += 1
            found["failed_receipts"] += bool(problem)
            if problem and len(found["problems"]) < MAX_LISTED:
                run = statement and statement["predicate"]["run"]
                found["problems"].append({"line": number, "run": run, "findings": [problem]})
            if disclosure and statement and disclosure.is_subject_of(statement):
                about_it.append(statement)
        found["incomplete"] = chains.completeness.problem
        if not (found["receipts"] or found["incomplete"]):
            raise InvalidValue("It holds no receipts, which proves nothing. Export it again.")
    found["runs"], found["unclosed_runs"] = len(chains.by_run), chains.unclosed
    found["summaries"] = chains.completeness.summaries
    found["disclosure"] = disclosure and _proof(disclosure, about_it)
    alarm = _alarm(found, options.require_closed)
    return Report({"ok": alarm is None, **found}, _view(found), alarm)


def _read_disclosure(path: str) -> Disclosure:
    with opened(path) as file:
        return Disclosure.parse(_whole(file, MAX_DISCLOSURE))


def _whole(file: IO[str], limit: int) -> str:
    if len(text := file.read(limit + 1)) > limit:
        raise InvalidValue(f"It is longer than the limit of {limit:,} characters. Check the path.")
    return text


def _proof(disclosure: Disclosure, statements: list[Statement]) -> dict[str, Any]:
    proof = disclosures.check(disclosure, statements)
    return {
        "operation": disclosure.operation,
        "matches": not proof.problems,
        "payload_hash": disclosure.payload_hash(),
        **vars(proof),
        "attempts": [{"number": number, "result": result} for number, result in proof.attempts],
    }


def _alarm(found: dict[str, Any], require_closed: bool) -> str | None:
    if found["failed_receipts"]:
        return f"{count(found['failed_receipts'], 'receipt')} failed the check."
    if found["incomplete"]:
        return "The file is not a whole export."
    if found["disclosure"] and not found["disclosure"]["matches"]:
        return "The disclosure does not match the receipts."
    if require_closed and found["unclosed_runs"]:
        return f"No closing receipt was found for {count(len(found['unclosed_runs']), 'run')}."
    return None


def _view(found: dict[str, Any]) -> Iterator[RenderableType]:
    for problem in found["problems"]:
        where = f"Line {problem['line']}" + (f", run {problem['run']}" if problem["run"] else "")
        yield line(f"{where}: {plain(problem['findings'][0])}", "bold red")
    if unlisted := found["failed_receipts"] - len(found["problems"]):
        yield line(f"And {count(unlisted, 'more receipt')}.")
    checked = f"Checked {count(found['receipts'], 'receipt')} of {count(found['runs'], 'run')}"
    if found["incomplete"]:
        yield line(found["incomplete"], "bold red")
    if found["failed_receipts"] or found["incomplete"]:
        yield line(f"{checked}.")
    else:
        yield line(f"{checked}: all verify.", "green")
        yield from _summaries(found["summaries"])
    if unclosed := found["unclosed_runs"]:
        runs = count(len(unclosed), "run")
        yield line(f"No closing receipt for {runs}, either unfinished or cut off:", "yellow")
        yield line("\n".join(f"  {run}" for run in unclosed))
    if found["disclosure"]:
        yield from _disclosure(found["disclosure"])


def _summaries(summaries: list[dict[str, Any]]) -> Iterator[RenderableType]:
    for summary in summaries:
        scope = "chosen runs" if summary["filtered"] else "every run"
        yield line(f"It holds the whole export of {scope}, made at {summary['at']}.")
    if not summaries:
        yield line(
            "It has no summary, like every export of version 0.1.0, so nothing shows whether "
            "runs were removed. Export it again to check that.",
            "yellow",
        )


def _disclosure(proof: dict[str, Any]) -> Iterator[RenderableType]:
    yield heading(f"Disclosure of operation {plain(proof['operation'])}")
    if not proof["matches"]:
        yield from (line(f"  {problem}", "bold red") for problem in proof["problems"])
        return
    approved = "approved and " if proof["digest"] else ""
    sent = "sent" if proof["effects"] else "attempted"
    approvers = [
        one.get("name") or f"user {one.get('id', 'not named')}" for one in proof["approvers"]
    ]
    yield line(f"  This is what was {approved}{sent}.", "green")
    yield facts(
        [
            ("payload", proof["payload_hash"]),
            ("digest", proof["digest"]),
            ("approved by", ", ".join(map(plain, approvers)) or "nobody"),
            ("attempts", ", ".join("{number}: {result}".format(**a) for a in proof["attempts"])),
            ("effects", "\n".join(map(plain, proof["effects"])) or "none known"),
            ("not proven", ", ".join(map(plain, proof["unproven"]))),
        ]
    )
