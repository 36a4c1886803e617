"""Which of a model call's arguments are the conversation, and which say how to answer it.

A stored turn answers its conversation, whatever the model, the tools, the settings and the system
prompt are by now. Otherwise each change to one of those would block every open conversation.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from durable_agent.codec import Tree, bare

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

    def differing(
        self, names: Collection[str], before: Mapping[str, Tree], now: Mapping[str, Tree]
    ) -> list[str]:
        """Those of the named arguments in which the conversation itself differs."""
        return [name for name in names if self._said(name, before) != self._said(name, now)]

    def _said(self, name: str, arguments: Mapping[str, Tree]) -> Tree:
        """The part of one argument that is conversation, or None."""
        if self.is_setting(name):
            return None
        value = bare(arguments.get(name))
        if self.takes_fields and isinstance(value, dict):
            if name == "prompt":  # A system prompt that the provider keeps, with blanks to fill.
                return value.get("variables")
            if name == "extra_body":
                fields = {key: self._said(key, value) for key in value}
                return {key: said for key, said in fields.items() if said is not None} or None
        if isinstance(value, list):
            # If there are only system messages, they are the question.
            return [item for item in value if not _is_system_message(item)] or value
        return value


def _is_system_message(item: Tree) -> bool:
    return isinstance(item, dict) and item.get("role") in _SYSTEM_ROLES
