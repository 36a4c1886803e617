"""Importing this module gives the sweeper the functions that deliver Slack's notices."""

from functools import partial

from durable_agent.models.notices import Medium
from durable_agent.slack import clicks, posting
from durable_agent.sweeper import outbox
from durable_agent.sweeper.notices import COURIERS

COURIERS[Medium.SLACK_CLICK] = partial(outbox.one_by_one, deliver=clicks.apply)
COURIERS[Medium.SLACK_POST] = partial(outbox.one_by_one, deliver=posting.post)
COURIERS[Medium.SLACK_SUMMARY] = partial(outbox.gathered, compose=posting.summarize)
COURIERS[Medium.SLACK_UPDATE] = partial(outbox.one_by_one, deliver=posting.update)
COURIERS[Medium.SLACK_ERASE] = partial(outbox.one_by_one, deliver=posting.update)
