"""A deploy under an open conversation. The model on loopback counts what is paid for."""

import asyncio
import io
import shlex

import pytest
from django.core.management import call_command

from durable_agent import Backoff, WorkflowTask, notify, resume, revise, wait_for
from durable_agent.evidence.hashes import without_notes
from durable_agent.integrations.model_calls import Answer, ModelTask
from durable_agent.integrations.openai import chat, default_client, request_chat
from durable_agent.rules.conversations import Conversation
from durable_agent.runs.conversations import MAX_REPLACEMENTS
from tests.conftest import on_postgresql
from tests.integrations.sdks.apis import APIS, HELLO, each_api
from tests.support.world import advance, drain, fresh, started

TOOLS = [{"type": "function", "name": "find"}]


def system(text, role="system"):
    return [{"role": role, "content": text}]


@pytest.fixture
def deploy(database, server, task):
    """Defines a workflow that takes two turns, waits, and takes a third."""

    def define(ask=chat, first=lambda topic: HELLO, **options):
        def talk(topic: str = "") -> str:
            history = list(first(topic))
            for turn in range(3):
                if turn == 2:
                    wait_for("reply")
                answer = ask(history, **options)
                history += [*answer.messages, {"role": "user", "content": "Go on."}]
            return answer.text

        return task(WorkflowTask, talk)

    return define


def replied(run):
    notify(run, "reply")
    drain()
    return fresh(run)


def models(server):
    return [request.body["model"] for request in server.requests]


def manage(*arguments):
    call_command("durable", *map(str, arguments), stdout=(out := io.StringIO()))
    return out.getvalue()


@on_postgresql
@each_api
def test_stored_turns_stand_and_the_next_is_asked_in_the_new_way(deploy, server, api):
    ask, required = APIS[api]
    long = "Be brief. " * 200  # So that a payload is stored as a copy from the one before it.
    run = started(deploy(ask, lambda _: system(long) + HELLO, **required, top_p=1).s())
    second = run.steps.filter(position=1)  # It is made to look as version 0.1.0 stored it.
    second.update(input_hashes=without_notes(second.get().input_hashes))
    new = {"model": "newer", "tools": TOOLS, "temperature": 0, "system": "Be kind."}

    deploy(ask, lambda _: system("Be kind.", "developer") + HELLO, **required | new)
    manage("check")

    assert (replied(run).state, len(server.requests)) == ("completed", 3)
    body = server.requests[-1].body
    assert (new.items() <= body.items(), "top_p" in body) == (True, False)
    assert body.get("messages", body.get("input"))[0] == system("Be kind.", "developer")[0]
    manage("verify")


@on_postgresql
def test_a_task_of_ones_own_may_get_another_system_message_and_nothing_else(deploy, server, task):
    def think(messages: list[dict], topic: str) -> Answer:
        return request_chat(default_client(), messages, model="m")

    ours = task(ModelTask, think)
    runs = [started(deploy(ours, topic="cats").s()) for _ in range(2)]

    deploy(ours, lambda _: system("Be kind.") + HELLO, topic="cats")
    assert replied(runs[0]).state == "completed"
    deploy(ours, topic="dogs")
    assert "another value for topic:" in replied(runs[1]).detail
    assert len(server.requests) == 5


@on_postgresql
@pytest.mark.parametrize("status", [429, 404], ids=["retrying", "failed"])
def test_a_turn_with_no_answer_yet_is_asked_in_the_new_way(deploy, server, status):
    run = started(deploy(model="old").s())
    server.fail_next(status=status)
    replied(run)

    deploy(first=lambda _: system("Be kind.") + HELLO, model="new")
    if status == 404:
        resume(run)
    advance(60)

    assert (fresh(run).state, models(server)) == ("completed", ["old"] * 3 + ["new"])
    assert "Be kind." in run.steps.current().last().operation.payload.arguments_text
    manage("verify")


@on_postgresql
def test_conversations_side_by_side_keep_their_own_turns(database, server, task):
    def deploy(model, order):
        async def ask(question):
            asked = [*system(model), {"role": "user", "content": question}]
            return (await chat(asked, model=model)).text

        async def talk() -> list[str]:
            return sorted(await asyncio.gather(*(ask(question) for question in order)))

        return task(WorkflowTask, talk)

    server.script = lambda asked: f"{asked.body['messages'][1]['content']} {asked.body['model']}"
    server.fail_next(status=429)
    run = started(deploy("old", "abc").s())

    deploy("new", "cab")
    advance(60)

    assert (fresh(run).result, len(server.requests)) == (["a new", "b old", "c old"], 4)


@on_postgresql
def test_a_lost_answer_is_bought_again_as_it_was_asked(deploy, server):
    server.fail_next(fault="drop")
    run = started(deploy(model="old").s())

    deploy(model="new")
    advance(60)

    assert (replied(run).state, models(server)) == ("completed", ["old", "old", "new", "new"])


@on_postgresql
def test_a_prompt_that_tells_the_time_does_not_retry_for_ever(deploy, server, task):
    def think(messages: list[dict]) -> Answer:
        return request_chat(default_client(), messages, model="m")

    ours, ticks = task(ModelTask, think, retries=Backoff(attempts=2)), iter(range(99))
    for _ in range(MAX_REPLACEMENTS + 2):
        server.fail_next(status=429)
    run = started(deploy(ours, lambda _: system(f"It is {next(ticks)}.") + HELLO).s())
    for _ in range(MAX_REPLACEMENTS + 1):
        advance(60)
    assert (fresh(run).state, len(server.requests)) == ("failed", MAX_REPLACEMENTS + 2)

    resume(run)  # A person may have deployed a cure.
    drain()

    assert server.requests[-2].body["messages"][0] == system(f"It is {next(ticks) - 1}.")[0]


@on_postgresql
def test_the_first_way_out_of_other_changed_input_pays_for_nothing_again(deploy, server):
    run = started(deploy(model="old").s())
    deploy(first=lambda _: [{"role": "user", "content": "Hi"}], model="new")
    assert "for messages: revise the run with all-paid in keep" in replied(run).detail

    offered = next(line for line in manage("show", run.pk).splitlines() if "manage.py" in line)
    manage(*shlex.split(offered)[2:])
    drain()

    assert (fresh(run).state, models(server)) == ("completed", ["old", "old", "new"])

    revise(run, redo=["chat#3"])  # New data ends the keeping, or it would never reach a kept call.
    drain()

    assert models(server)[3:] == ["new"] * 3


@on_postgresql
def test_a_revision_asks_again_only_if_it_brings_new_data(deploy, server):
    run = started(deploy(first=lambda topic: system(topic) + HELLO, model="old").s("cats"))
    revise(run, input="dogs")
    drain()
    assert [one.body["messages"][0]["content"] for one in server.requests[2:]] == ["dogs"] * 2

    deploy(model="new")
    revise(run)

    assert (replied(run).state, models(server)) == ("completed", ["old"] * 4 + ["new"])


@pytest.mark.parametrize(
    ("before", "now", "differs"),
    [
        ({"previous_response_id": "resp_1"}, {}, True),
        ({"input": "Why?"}, {"input": "How?"}, True),
        ({"messages": system("Sum up A.")}, {"messages": system("Sum up B.")}, True),
        ({"prompt": {"variables": {"q": 1}}}, {"prompt": {"variables": {"q": 2}}}, True),
        ({"prompt": {"id": "p", "version": 1}}, {"prompt": {"id": "p", "version": 2}}, False),
        ({"extra_body": {"conversation": "a"}}, {"extra_body": {"conversation": "b"}}, True),
        ({}, {"extra_body": {"top_k": 3}}, False),
    ],
)
def test_what_counts_as_the_conversation(before, now, differs):
    within = Conversation(takes_fields=True).within
    assert (within(before.items()) != within(now.items())) == differs


@on_postgresql
def test_a_call_that_a_deploy_adds_does_not_pass_for_the_one_after_it(database, server, task):
    prompts = ["Reply."]

    def talk() -> list[str]:
        answers = [chat(system(prompt) + HELLO, model="gpt-4o").text for prompt in prompts]
        wait_for("reply")
        return answers

    run = started(task(WorkflowTask, talk).s())
    prompts.insert(0, "Moderate.")
    assert (replied(run).reason, len(server.requests)) == ("input_changed", 1)
    assert "a deploy has put before it" in fresh(run).detail

    revise(run, redo=["chat"])
    drain()
    asked = [request.body["messages"][0]["content"] for request in server.requests]
    assert (fresh(run).state, asked) == ("completed", ["Reply.", "Moderate.", "Reply."])
