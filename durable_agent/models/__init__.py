"""The tables. Read them freely; change them only through this app's functions."""

from durable_agent.models.activity import Activity
from durable_agent.models.channels import Channel
from durable_agent.models.feed import Feed, FeedEntry
from durable_agent.models.flow import Bucket, Event, Slot
from durable_agent.models.identifiers import Identifier
from durable_agent.models.ledger import Attempt, Observation, Operation
from durable_agent.models.notices import Digest, Notice, SlackMessage
from durable_agent.models.payloads import Payload
from durable_agent.models.receipts import Receipt
from durable_agent.models.review import Approval, Decision
from durable_agent.models.runs import Run
from durable_agent.models.spending import BudgetUsage, Charge
from durable_agent.models.steps import Step
from durable_agent.models.workers import Worker

__all__ = [
    "Activity",
    "Approval",
    "Attempt",
    "Bucket",
    "BudgetUsage",
    "Channel",
    "Charge",
    "Decision",
    "Digest",
    "Event",
    "Feed",
    "FeedEntry",
    "Identifier",
    "Notice",
    "Observation",
    "Operation",
    "Payload",
    "Receipt",
    "Run",
    "SlackMessage",
    "Slot",
    "Step",
    "Worker",
]
