"""`durable-agent`: audit a ledger and verify receipts, with no Django project."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from django.core.management.base import OutputWrapper

from durable_agent.errors import DurableError
from durable_agent.management.evidence import audit, verify
from durable_agent.management.output import Output

NEEDS_ATTENTION, NOT_DONE, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    output = Output(OutputWrapper(sys.stdout), OutputWrapper(sys.stderr), options)
    try:
        alarm = options.run(options, output)
    except DurableError as error:
        output.failure(str(error))
        output.warn(str(error))
        return NOT_DONE
    except KeyboardInterrupt:
        return INTERRUPTED
    if alarm:
        output.warn(alarm)
    return NEEDS_ATTENTION if alarm else 0


def _audit(options: Namespace, output: Output) -> str | None:
    return audit.of_file(options.file, output)


def _verify(options: Namespace, output: Output) -> str | None:
    report = verify.report(options, verify.read_keys(options.keys))
    output.report(report)
    return report.alarm


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        "durable-agent",
        description="Check exported evidence, with no Django project.",
        epilog="Exits 0 if all is well, 1 if a person should look, 2 if a file cannot be read.",
    )
    verbs = parser.add_subparsers(metavar="VERB", required=True, title="verbs")

    auditing = verbs.add_parser("audit", help=audit.HELP, description=audit.HELP)
    auditing.add_argument("file", metavar="FILE", help=audit.FILE_HELP)
    auditing.set_defaults(run=_audit)

    about = "Check the signatures and chains of exported receipts, and that the file is whole."
    verifying = verbs.add_parser("verify", help=about, description=about)
    verifying.add_argument("file", metavar="FILE", help=verify.FILE_HELP)
    verifying.add_argument("--keys", metavar="FILE", required=True, help=verify.KEYS_HELP)
    verify.add_arguments(verifying)
    verifying.set_defaults(run=_verify)

    for verb in (auditing, verifying):
        verb.add_argument("--json", action="store_true", help="Print one JSON document.")
        verb.add_argument("--no-color", action="store_true", help="Never colour the output.")
        verb.add_argument("--force-color", action="store_true", help="Colour it even in a pipe.")
    return parser
