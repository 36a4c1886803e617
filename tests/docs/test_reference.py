"""The reference has every public name, and each has a docstring."""

import re
from functools import cache
from importlib import import_module

import pytest
from pydantic import BaseModel

from docs import hooks
from docs.docstrings import asked_for, attributes, find, not_shown, source
from durable_agent import conf, models, signals, typed
from durable_agent.management.verbs import VERBS
from durable_agent.rules import states
from durable_agent.testing.kit import Durable
from tests.docs import markdown

PUBLIC_MODULES = [
    *("", ".feed", ".senders", ".testing"),
    *(f".integrations.{name}" for name in ("openai", "anthropic")),
    *(f".integrations.{name}" for name in ("langchain", "pydantic_ai", "openai_agents")),
]

# The columns that only the engine reads, besides those whose names end in `_json`.
INTERNAL = {
    "Run": """given_title has_about is_indexed input_hash salt key_hash tenant_hash parent_position
        place origin_position shared_budget_id signing_key_id cause cause_params lane rank trace
        routed_step due_at reminders change_count last_commit crashes restarts awaited_id holder
        awaited_revision restored_at lease_token lease_until queued_at parked_at woken_from""",
    "Step": """id node_index revision input_hashes needs_result is_kept branch end_order failures
        outages failing_since""",
    "Approval": "claimed_by claimed_until",
    "Decision": "id",
    "Operation": """key_hash held_key cleared_count restarted_count accepted_effects paid_again
        revision recoverable deadline""",
    "Attempt": """id payload_hash channel_hash lease_token presumed key_number key_scope lost_at
        key_expires_at reported reported_at is_outage is_risky_probe""",
    "Observation": "id",
    "Receipt": "id",
    "Charge": "id restarts",
    "Activity": "id",
}


@cache
def shown():
    """The path of each name and member that the pages ask mkdocstrings for."""
    text = "".join(markdown.named(name).path.read_text() for name in ("api.md", "models.md"))
    return list(asked_for(text))


def missing(paths):
    present = {find(path).path for path in shown()}
    return [path for path in paths if find(path).path not in present]


def test_each_name_that_is_shown_has_a_docstring():
    # Of a QuerySet, only the methods are shown.
    paths = [path for path in shown() if not path.endswith("QuerySet")]
    assert [path for path in paths if not find(path).docstring] == []


def test_the_build_notices_a_member_or_a_field_that_a_page_leaves_out():
    path = "durable_agent.models.Charge"
    page = f"::: {path}\n    options:\n      members: [usd]"
    html = f"<p>{find(path).docstring.value}</p><p>The cost in <em>dollars</em>.</p>"
    assert not_shown(page, html) == []
    assert not_shown(page, html.replace("<em>dollars</em>", "")) == [f"{path}.usd"]
    assert not_shown(page, html.replace("The run that paid.", "")) == [f"{path}.run"]


@pytest.mark.parametrize("module", [f"durable_agent{name}" for name in PUBLIC_MODULES])
def test_each_exported_name_is_shown(module):
    exports = source()[module.partition(".")[2]].exports if "." in module else source().exports
    assert exports
    assert missing(f"{module}.{name}" for name in exports) == []


def test_each_signal_and_each_method_of_the_fixture_is_shown():
    sent = [name for name, one in vars(signals).items() if isinstance(one, signals.Signal)]
    assert missing(f"signals.{name}" for name in sent) == []
    methods = {name for name in vars(Durable) if not name.startswith("_")} - {"installed"}
    assert missing(f"testing.kit.Durable.{name}" for name in methods) == []


@pytest.mark.parametrize("kind", ["Step", "Paid", "Send", "Workflow"])
def test_each_option_of_a_task_is_shown(kind):
    options = getattr(typed, f"{kind}Options").__annotations__
    ours = [name for name in options if name in find(f"{kind}Task").all_members]
    ours = set(ours) - set(typed.CeleryOptions.__annotations__)
    assert ours
    assert missing(f"{kind}Task.{name}" for name in ours) == []


@pytest.mark.parametrize("name", ["Review", "Backoff", "Limit", "Budget", "ProviderKey", "Found"])
def test_each_field_of_a_policy_is_described(name):
    policy = getattr(import_module("durable_agent"), name)
    assert set(attributes(name)) == set(policy.__dataclass_fields__)


def test_each_field_of_a_message_is_shown():
    for module in ("durable_agent.senders", "durable_agent.integrations.model_calls"):
        for name, kind in vars(import_module(module)).items():
            if f"{module}.{name}" in shown() and BaseModel in getattr(kind, "__mro__", ()):
                assert missing(f"{module}.{name}.{field}" for field in kind.model_fields) == []


@pytest.mark.parametrize("name", INTERNAL)
def test_each_column_is_described_or_is_known_to_be_internal(name):
    model, described = getattr(models, name), set(attributes(f"models.{name}"))
    columns = {one.name for one in model._meta.fields if not one.name.endswith("_json")}
    assert missing([f"models.{name}"]) == []
    assert columns - described - set(INTERNAL[name].split()) == set()
    assert [one for one in described if not hasattr(model, one)] == []


@pytest.mark.parametrize(
    "name", ["RunState", "Reason", "StepState", "Kind", "OperationState", "ApprovalState"]
)
def test_each_state_and_reason_is_described(name):
    kind = getattr(states, name)
    terms = " ".join(re.findall(r"^\s*- (.*?):", kind.__doc__, re.MULTILINE))
    assert missing([f"rules.states.{name}"]) == []
    assert sorted(re.findall(r"`(\w+)`", terms)) == sorted(kind)


def headings_once_filled_in(name):
    text = hooks.fill_in(markdown.named(name).path.read_text())
    return set(re.findall(r"^### `?(\w+)`?$", text, re.MULTILINE))


def test_each_setting_and_each_verb_is_shown():
    assert {one.name for one in conf.ALL} - headings_once_filled_in("settings.md") == set()
    assert set(VERBS) - headings_once_filled_in("commands.md") == set()
