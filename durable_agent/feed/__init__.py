"""Reading a run's feed. These are the events that `follow` and `afollow` give."""

from durable_agent.feed.events import (
    Answer,
    ApprovalClosed,
    ApprovalOpened,
    Ended,
    Event,
    Progress,
    Reset,
    Retraction,
    Text,
    Waiting,
    Working,
)

__all__ = [
    "Answer",
    "ApprovalClosed",
    "ApprovalOpened",
    "Ended",
    "Event",
    "Progress",
    "Reset",
    "Retraction",
    "Text",
    "Waiting",
    "Working",
]
