"""Which of a model call's arguments are the conversation, and which say how to answer it.

A stored turn answers its conversation, whatever the model, the tools, the settings and the system
prompt are by now. Otherwise each change to one of those would block every open conversation.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter

from durable_agent.codec import Tree, bare, canonical, has_notes

# The fields of a request that carry the conversation, or name one that the provider keeps.
_CONVERSATION = ("messages", "input", "previous_response_id", "conversation", "prompt")
_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Conversation:
    """Where the conversation is in the arguments of a task that calls a model."""

    #: Whether its arguments are the fields of a provider's request. Those of a user's own task may
    #: be anything, so there only system messages are told from the conversation.
    takes_fields: bool = False

    def is_setting(self, name: str) -> bool:
        return self.takes_fields and name not in (*_CONVERSATION, "extra_body")

    def within(self, arguments: Iterable[tuple[str, Tree]]) -> list[Tree]:
        """The names and values of the arguments, with all left out that is not conversation."""
        said = ([name, self._said(name, tree)] for name, tree in arguments)
        return sorted((pair for pair in said if pair[1] is not None), key=itemgetter(0))

    def _said(self, name: str, tree: Tree) -> Tree:
        if self.is_setting(name):
            return None
        value = bare(tree) if has_notes(canonical(tree)) else tree
        if self.takes_fields and isinstance(value, dict):
            if name == "prompt":  # A system prompt that the provider keeps, with blanks to fill.
                return value.get("variables")
            if name == "extra_body":
                return self.within(value.items()) or None
        if isinstance(value, list):
            # If there are only system messages, they are the question.
            return [item for item in value if not _is_system_message(item)] or value
        return value


def _is_system_message(item: Tree) -> bool:
    return isinstance(item, dict) and item.get("role") in _SYSTEM_ROLES
