"""`manage.py durable VERB`: parse, run the verb, print its report, and set the exit code."""

import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from contextlib import redirect_stdout
from typing import Any

from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.core.management.base import BaseCommand, CommandError
from django.db import DatabaseError

from durable_agent import conf
from durable_agent.errors import DurableError
from durable_agent.management import filters
from durable_agent.management.drawing import printable
from durable_agent.management.output import Output
from durable_agent.management.verbs import VERBS

NEEDS_ATTENTION, NOT_DONE, INTERRUPTED = 1, 2, 130

_JSON_HELP = "Print one JSON document, and nothing else, on standard output."
_USER_HELP = "Act as this login name: with their permissions, on the runs that they may see."


class Command(BaseCommand):
    help = "Start, inspect, steer and verify durable runs."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--json", action="store_true", help=_JSON_HELP)
        verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True, title="verbs")
        for name, verb in VERBS.items():
            summary = (verb.__doc__ or "").partition("\n\n")[0]
            own = verbs.add_parser(name, help=summary, description=verb.__doc__)
            verb().add_arguments(own)
            if verb.takes_user:
                own.add_argument("--user", required=verb.needs_user, help=_USER_HELP)
            _accept_after_the_verb(own)

    def get_check_kwargs(self, options: dict[str, Any]) -> Any:
        """Skip the system checks that use a database.

        Django 6.1 would connect to every alias, and one that is down would stop every verb.
        """
        return {"databases": []}

    def handle(self, *args: Any, **options: Any) -> None:
        given = Namespace(**options)
        output = Output(self.stdout, self.stderr, given)
        try:
            with redirect_stdout(sys.stderr):  # What a task prints must not get into the report.
                filters.warn_of_a_mistyped_channel(given, output)
                filters.warn_of_unindexed_runs(given, output)
                report = VERBS[given.verb]().run(given, output)
        except (Exception, KeyboardInterrupt) as error:
            message = _explain(error)
            output.failure(message)
            code = NOT_DONE if isinstance(error, Exception) else INTERRUPTED
            raise CommandError(printable(message), returncode=code) from error
        output.report(report)
        if report.alarm:
            raise CommandError(printable(report.alarm), returncode=NEEDS_ATTENTION)


def _accept_after_the_verb(parser: ArgumentParser) -> None:
    """Accept `--json` and Django's own options after the verb too.

    They have no defaults here, which would overwrite what was given before the verb.
    """
    unlisted: dict[str, Any] = {"default": SUPPRESS, "help": SUPPRESS}
    parser.add_argument("--json", action="store_true", default=SUPPRESS, help=_JSON_HELP)
    parser.add_argument("-v", "--verbosity", type=int, choices=range(4), **unlisted)
    for option in ("--settings", "--pythonpath"):
        parser.add_argument(option, **unlisted)
    for flag in ("--traceback", "--no-color", "--force-color", "--skip-checks"):
        parser.add_argument(flag, action="store_true", **unlisted)


def _explain(error: BaseException) -> str:
    if isinstance(error, CommandError | DurableError | PermissionDenied | ImproperlyConfigured):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted. Runs that had started go on: see `manage.py durable list`."
    if isinstance(error, DatabaseError):
        finding = str(error).strip().partition("\n")[0]
        return (
            f"The database {conf.DATABASE()!r} answered: {finding}. "
            "Check that it is up, and that `manage.py migrate` has run on it."
        )
    return f"{type(error).__name__}: {error}. Add --traceback to see where it was raised."
