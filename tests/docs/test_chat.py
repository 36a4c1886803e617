"""The page on building a chat: its files, as a customer reaches them over HTTP."""

import json
import re
import sys
from datetime import timedelta

from django.test import Client

from tests.docs import markdown
from tests.docs.pages import follows
from tests.support.model_server import Reply


def refunds_what_is_named(request):
    last = request.body["messages"][-1]
    if last["role"] == "tool":
        return f"So: {last['content']}"
    order = last["content"].partition("Refund ")[2]
    return Reply(calls=[("refund", {"order": order})]) if order else "Hello there."


def copy_files(page, folder):
    """Each block that begins with a path in the app becomes that file."""
    for block in markdown.named("chat.md").blocks:
        if found := re.match(r"{?# (chat/\S+)", block.text):
            (folder / found[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / found[1]).write_text(block.text)
            page.left = [other for other in page.left if other != block]


class Customer:
    """Makes the requests that a browser makes for the page and for watch.js."""

    def __init__(self, user, durable):
        self.client, self.durable = Client(enforce_csrf_checks=True), durable
        login = self.client.get("/chat/")["Location"]
        self.client.get(login)
        assert self.post(login, {"username": user.username, "password": "pw"}).url == "/chat/"

    def post(self, url, data, **options):
        headers = {"X-CSRFToken": self.client.cookies["csrftoken"].value}
        return self.client.post(url, data, headers=headers, **options)

    def find(self, pattern):
        return re.search(pattern, self.client.get("/chat/").text)[1]

    def write(self, text, submits=1):
        form = {"text": text, "key": self.find(r'name="key" value="(.+?)"')}
        for _ in range(submits):
            assert self.post("/chat/", form).url == "/chat/"
        self.stream = self.find(r'watch\("(.+?)"')
        return self.read()

    def read(self):
        self.durable.drain()
        lines = self.client.get(self.stream).getvalue().decode().splitlines()
        events = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
        states = [one["snapshot"]["durable"] for one in events if "snapshot" in one]
        self.approvals = states[-1]["approvals"]
        return [text for one in events if (text := one.get("value") or one.get("delta"))]

    def press(self, approved):
        (approval,) = self.approvals
        resume = {"interruptId": approval["id"], "status": "resolved"}
        resume["payload"] = {"approved": approved, "note": ""}
        body = {"threadId": "t", "runId": "r", "messages": [], "resume": [resume]}
        assert self.post(self.stream, body, content_type="application/json").status_code == 200
        return self.read()


@follows("chat.md")
def test_chat(page, durable, server, settings, tmp_path, monkeypatch, django_user_model, request):
    copy_files(page, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for module in ("chat", "chat.tasks", "chat.views"):
        request.addfinalizer(lambda module=module: sys.modules.pop(module, None))
    page.run("urlpatterns")
    durable.enable_sending()
    settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": page.urlpatterns})
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path / "chat/templates"]}]
    server.script, pay_refund = refunds_what_is_named, sys.modules["chat.tasks"].pay_refund
    users = [django_user_model.objects.create_user(name, password="pw") for name in ("ada", "bob")]
    ada, bob = (Customer(user, durable) for user in users)

    assert ada.write("Hello", submits=2) == ["Hello", "Hello there."]
    assert bob.client.get(ada.stream).status_code == 404
    assert ada.write("Refund B-2")[-1] == "So: There is no such tool or order."

    ada.write("Refund A-17")
    assert ada.approvals[0]["preview"] == "Refund $12.50 for order A-17?"
    assert ada.press(approved=False)[-2] == "The refund was not confirmed."
    ada.write("Refund A-17")
    assert not durable.calls(pay_refund)
    assert ada.press(approved=True)[-2:] == [
        "Order A-17 is refunded.",
        "So: Order A-17 is refunded.",
    ]
    assert ada.write("Refund A-17")[-2] == "Order A-17 is refunded."

    durable.advance(timedelta(days=2))
    assert ada.write("Refund A-17")[:2] == ["Refund A-17", "Order A-17 is refunded."]
    assert durable.calls(pay_refund) == [("A-17", 1250)]
    assert len(server.requests) == 11
