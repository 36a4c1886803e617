"""The support agent on the wire: tool calling, and the real Stripe SDK."""

import json

import pytest

HANDLE_ONE = """
from django.core.management import call_command
from durable_agent.runs.runner import run_here
User.objects.create_user("ada")
call_command("agent_start", "The mug is chipped.", by="ada", email="Jonas <jonas@example.org>")
run_here(Run.objects.get().pk)
answer = [one.content["email"]["body"] for one in Approval.objects.all()]
"""


@pytest.mark.slow
def test_a_model_looks_up_refunds_and_replies_by_tool_calls(site, model, stripe):
    customer, charge = stripe.customer("jonas@example.org"), stripe.charge(cents=4_000)
    refund = {"name": "refund", "arguments": {"charge": charge, "amount": 12.5}}
    model.calls = [
        [{"name": "look_up_charges", "arguments": ""}, refund],
        [{"name": "refund", "arguments": '{"charge": '}],
        [refund],
    ]

    drafts = site.ask(HANDLE_ONE)

    assert drafts == ["We are on it.\n\n> The mug is chipped.\n"]
    assert [(one["charge"], one["amount"]) for one in stripe.refunds()] == [(charge, 1250)]
    asked = [request.parameters for request in stripe.proxy.requests]
    assert asked[:2] == [{"email": "jonas@example.org"}, {"customer": customer, "limit": "20"}]

    *_, (_, _, last) = model.requests
    names = [tool["function"]["name"] for tool in last["tools"]]
    assert names == ["look_up_charges", "refund", "reply", "hand_over"]
    calls = [call for message in last["messages"] for call in message.get("tool_calls", [])]
    results = {one["tool_call_id"]: one["content"] for one in last["messages"][3::2]}
    listed, refused, refunded = (results[call["id"]] for call in calls)
    assert listed.startswith(f"{charge}: 40.00 USD refundable.")
    assert refused.startswith("Refused: Bad arguments. Invalid JSON")
    assert refunded == "Refunded 12.50 USD."
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [
        {},
        {},
        refund["arguments"],
    ]
