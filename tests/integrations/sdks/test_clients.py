import asyncio
import gc
import inspect
import os
import ssl

import anthropic
import openai
import pytest
import trustme

from durable_agent.integrations import anthropic as our_anthropic
from durable_agent.integrations import openai as our_openai
from durable_agent.integrations.clients import one_request, tls_context

CLIENTS = [openai.OpenAI, openai.AsyncOpenAI, anthropic.Anthropic, anthropic.AsyncAnthropic]


async def ask(client):
    api = client.chat.completions if hasattr(client, "chat") else client.messages
    reply = api.create(model="m", max_tokens=9, messages=[{"role": "user", "content": "Hi"}])
    return await reply if inspect.isawaitable(reply) else reply


@pytest.mark.parametrize("kind", CLIENTS)
@pytest.mark.parametrize("status", [307, 429, 500])
def test_a_copy_makes_one_request_and_the_original_is_as_it_was(server, kind, status):
    async def both(original):
        server.fail_next(status=status)
        with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)):
            await ask(one_request(original))
        assert len(server.requests) == 1

        gc.collect(0)
        server.fail_next(status=status, headers={"retry-after-ms": "1"})
        await ask(original)
        assert len(server.requests) == 3

    asyncio.run(both(kind()))


def test_a_copy_keeps_the_http_clients_settings_and_outlives_the_original(server):
    seen = []
    http = openai.DefaultHttpxClient(event_hooks={"request": [seen.append]})
    copies = [one_request(openai.OpenAI(http_client=http)), one_request(openai.OpenAI())]
    gc.collect()

    for copy in copies:
        asyncio.run(ask(copy))

    assert (len(seen), len(server.requests)) == (1, 2)


def test_certificates_are_loaded_once_and_again_when_they_change(server, monkeypatch, tmp_path):
    def trusted():
        [certificate] = tls_context().get_ca_certs(binary_form=True)
        return ssl.DER_cert_to_PEM_cert(certificate).encode()

    loads, load = [], ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(
        ssl.SSLContext, "load_verify_locations", lambda *given: loads.append(load(*given))
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(file := tmp_path / "authority.pem"))
    for number in (1, 2):
        file.write_bytes(pem := trustme.CA().cert_pem.bytes())
        os.utime(file, (number, number))
        for module in (our_openai, our_anthropic) * 2:
            monkeypatch.setenv("OPENAI_API_KEY", key := f"key-{len(server.requests)}")
            monkeypatch.setenv("ANTHROPIC_API_KEY", key)
            with module.default_client() as client:
                asyncio.run(ask(client))
            assert key in str(server.requests[-1].headers)
        assert (len(loads), trusted()) == (number, pem)
