"""One attempt is one request, whichever client makes it. They are counted at the server."""

import asyncio
from contextlib import suppress

import boto3
import cohere
import httpx2
import pytest
from botocore.config import Config
from pydantic_ai import Agent, ModelResponse, TextPart
from pydantic_ai.models.bedrock import BedrockConverseModel
from pydantic_ai.models.cohere import CohereModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.bedrock import BedrockProvider
from pydantic_ai.providers.cohere import CohereProvider
from pydantic_ai.providers.openai import OpenAIProvider

from durable_agent import PaidTask
from durable_agent.integrations.pydantic_ai import durable as wrap
from tests.conftest import on_postgresql
from tests.integrations.pydantic_ai.script import fresh
from tests.support.model_server import Reply

pytestmark = on_postgresql


def at_cohere(url):
    return CohereModel("command-r", provider=CohereProvider(api_key="k", base_url=url))


def at_cohere_with_its_client(url):
    client = cohere.AsyncClientV2(api_key="k", base_url=url)
    return CohereModel("command-r", provider=CohereProvider(cohere_client=client))


def at_bedrock(url, attempts=1):
    client = boto3.client(
        "bedrock-runtime",
        endpoint_url=url,
        region_name="eu-west-1",
        aws_access_key_id="k",
        aws_secret_access_key="s",
        config=Config(retries={"total_max_attempts": attempts}),
    )
    return BedrockConverseModel("amazon.nova-pro", provider=BedrockProvider(bedrock_client=client))


class Insistent(httpx2.AsyncHTTPTransport):
    async def handle_async_request(self, request):
        with suppress(httpx2.TransportError):
            if (response := await super().handle_async_request(request)).is_success:
                return response
        return await super().handle_async_request(request)


def through_a_retrying_transport(url):
    provider = OpenAIProvider(http_client=httpx2.AsyncClient(transport=Insistent()))
    return OpenAIChatModel("gpt-4o", provider=provider)


@pytest.mark.parametrize("fault", [{"status": 500}, {"status": 307}, {"fault": "drop"}], ids=str)
@pytest.mark.parametrize(
    "model", [at_cohere, at_cohere_with_its_client, at_bedrock, through_a_retrying_transport]
)
def test_an_attempt_that_fails_is_one_request(server, converse, model, fault):
    server.script = lambda request: Reply(**fault)
    run = converse(wrap(Agent(model(server.anthropic_url))))
    assert (run.reason, len(server.requests)) == ("retry", 1)
    is_the_apis = fault.get("status") == 500 and "transport" not in model.__name__
    assert run.operations.get().state == ("pending" if is_the_apis else "unknown")


def test_coheres_429_is_left_to_the_run(server, converse):
    server.script = lambda request: Reply(status=429)
    run = converse(wrap(Agent(at_cohere(server.anthropic_url))))
    assert (run.reason, len(server.requests)) == ("retry", 1)


@pytest.mark.parametrize("model", ["openai-chat:gpt-4o", "anthropic:claude-sonnet-5-5"])
def test_a_setting_does_not_turn_retries_on_again(server, converse, model):
    server.fail_next(status=500, headers={"retry-after-ms": "1"})
    run = converse(wrap(Agent(model, model_settings={"max_retries": 2})))
    assert (run.reason, len(server.requests)) == ("retry", 1)


def test_a_transport_may_repeat_what_was_turned_away_and_anything_outside_a_run(server, converse):
    agent = Agent(through_a_retrying_transport(None))
    server.fail_next(status=429)
    assert (converse(wrap(agent)).result, len(server.requests)) == ("Hello there.", 2)

    server.fail_next(status=500)
    assert asyncio.run(agent.run("Hi.", model_settings={"max_retries": 0})).output == "Hello there."


def test_a_client_whose_retries_cannot_be_turned_off_is_refused(server, converse):
    run = converse(wrap(Agent(at_bedrock(server.anthropic_url, attempts=2))))
    assert (run.state, "total_max_attempts" in run.detail, server.requests) == ("failed", True, [])


def test_so_is_an_unknown_one_until_it_says_that_it_has_none(converse):
    class Client:
        max_retries = 2

    model = FunctionModel(lambda messages, info: ModelResponse([TextPart("Hello.")]))
    model.client = Client()
    assert "max_retries = 0" in converse(wrap(Agent(model))).detail

    model.client.max_retries = 0
    assert converse(wrap(Agent(model))).result == "Hello."


@pytest.mark.parametrize(
    ("statuses", "reason"),
    [([500], "unknown_outcome"), ([429], "retry"), ([200, 429], "unknown_outcome")],
)
def test_an_agent_in_a_tool_repeats_nothing_that_may_be_paid(server, converse, statuses, reason):
    async def research() -> None:
        for question in ("Who?", "Why?"):
            await Agent("openai-chat:gpt-4o").run(question)

    server.fail_next(calls=[("research", {})])
    for status in statuses:
        server.fail_next(status=status)

    run = converse(
        wrap(Agent("openai-chat:gpt-4o", tools=[research]), tools={"research": PaidTask})
    )

    assert (fresh(run).reason, len(server.requests)) == (reason, 1 + len(statuses))
