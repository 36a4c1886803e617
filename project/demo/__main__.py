"""Draft replies, approve some, kill the worker in the middle of a send, and count the mail.

At a terminal, then serve the chat and the admin.
"""

import sys
from argparse import ArgumentParser

from project.demo import stage
from project.demo.mailserver import MailServer
from project.demo.processes import exit_with
from project.environment import ROOT


def main() -> bool:
    parser = ArgumentParser(prog="python -m project.demo", description=__doc__)
    add = parser.add_argument
    add("tickets", nargs="?", default=str(ROOT / "fixtures/tickets.csv"), help="CSV or NDJSON.")
    add("--limit", type=int, default=24, help="How many of its messages to draft. Default: 24.")
    options = parser.parse_args()
    if options.limit < 1:
        parser.error(f"--limit is {options.limit}. Give 1 or more.")
    with stage.set_up("demo", MailServer()) as ready:
        from project.demo import story  # It imports models, which need Django set up.

        at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
        return story.tell(ready, options.tickets, limit=options.limit, stay=at_terminal)


if __name__ == "__main__":
    exit_with(main)
