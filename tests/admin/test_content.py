"""Content reads like the thing itself, with nothing left out, and differences are bounded."""

from difflib import SequenceMatcher
from html import unescape

import pytest
from django.template.loader import render_to_string
from hypothesis import given
from hypothesis import strategies as st

from durable_agent.admin.inbox import diffs
from durable_agent.content.html_mail import outline
from durable_agent.content.layout import parts
from durable_agent.senders import send_email, send_webhook
from tests.admin.pages import url
from tests.conftest import on_sqlite
from tests.support.world import pending, started

NAMES = "to recipient email from cc subject body text html url method headers payload json other"
WORDS = st.from_regex(r"\A[a-z]{8}(@x)?\Z") | st.just("<blink>a@b")
VALUES = WORDS | st.lists(WORDS, max_size=2) | st.dictionaries(WORDS, WORDS, max_size=2)
THINGS = st.dictionaries(st.sampled_from(NAMES.split()), VALUES, min_size=6)


@on_sqlite
def test_an_email_reads_as_one(database, root):
    email = {"to": "a@example.com", "bcc": "b@example.com", "subject": "Hi", "body": "Plain"}
    run = started(send_email.s({**email, "from_email": "me@example.com", "html": "<b>Rich</b>"}))

    page = root.open(url(pending(run)))

    assert "Hi From me@example.com To a@example.com Bcc b@example.com" in page.text
    assert "Rich Plain text Plain HTML source <b>Rich</b> Empty: cc, reply_to" in page.text
    assert "About these values email leaves unset: cc, reply_to" in page.text


@on_sqlite
def test_a_webhook_reads_as_a_request(database, root):
    hook = {"url": "https://example.com/in", "payload": {"n": 1}, "headers": {"X-Kind": "paid"}}

    page = root.open(url(pending(started(send_webhook.s({**hook, "secret": "shop"})))))

    assert 'POST https://example.com/in X-Kind paid payload { "n": 1 } secret shop' in page.text


@pytest.mark.parametrize(
    ("content", "shapes"),
    [
        ({"recipient": "a@b", "subject": "Hi", "message": "Text"}, ["email"]),
        ({"mail": {"to": ["a@b"], "body": "Text"}, "cents": 5}, ["email", "fields"]),
        ({"to": "+44 20 7946 0000", "body": "A text message"}, ["fields"]),
        ({"url": "https://example.com", "title": "A bookmark"}, ["fields"]),
        ({}, ["fields"]),
    ],
)
def test_shapes(content, shapes):
    assert [part.shape for part in parts(content)] == shapes


@given(THINGS | st.dictionaries(WORDS, THINGS, max_size=2))
def test_every_value_is_shown_as_text(content):
    def leaves(value):
        inner = value.values() if isinstance(value, dict) else value
        return [value] if isinstance(value, str) else [x for one in inner for x in leaves(one)]

    pairs = [(part, []) for part in parts(content)]
    html = render_to_string("durable_agent/content/parts.html", {"parts": pairs})

    assert "<blink" not in html
    assert all(unescape(html).count(one) >= leaves(content).count(one) for one in leaves(content))


def test_html_shows_hidden_text_and_addresses_and_keeps_no_attribute():
    html = outline(
        '</div></section><script>go()</script><p onclick="go()" style="display:none">Hid&lt;den'
        '<a href="/first" href="/second">Bank</a><img src="/pixel"><iframe src="/f"></iframe><b>'
    )

    assert html == (
        '<p>Hid&lt;den<u>Bank</u> <span class="da-address">[/first]</span>'
        '<span class="da-address">[image: /pixel]</span><b></b></p>'
    )
    assert outline("<a " * 100_000) is None


@given(*[st.lists(st.sampled_from(["a", "bc", " ", "\n", "."]), max_size=40).map("".join)] * 2)
def test_both_texts_can_be_read_from_their_difference(old, new):
    pieces = dict(diffs.diff(old, new).fields).get("", [("same", old)])

    assert "".join(text for kind, text in pieces if kind != "ins") == old
    assert "".join(text for kind, text in pieces if kind != "del") == new


def test_added_removed_and_retyped_fields_differ():
    found = diffs.diff({"to": ["a"], "n": 1, "gone": 2}, {"to": ["a", "b"], "n": "1"})

    assert dict(found.fields) == {
        "to.1": [("ins", "b")],
        "n": [("del", "1"), ("ins", "'1'")],
        "gone": [("del", "2")],
    }


@pytest.mark.parametrize("repeats", [300, 3_000, 30_000, 1_000_000])
def test_the_work_and_the_output_are_bounded(repeats, monkeypatch):
    work, find = [], SequenceMatcher.find_longest_match

    def counted(self, alo, ahi, *rest):
        work.append(sum(len(self.b2j.get(one, ())) for one in self.a[alo:ahi]))
        return find(self, alo, ahi, *rest)

    monkeypatch.setattr(SequenceMatcher, "find_longest_match", counted)
    [(_, pieces)] = diffs.diff("a\nb\n" * repeats, "c\na\n" * repeats).fields

    assert sum(work) <= 1_000_000
    assert sum(len(text) for _, text in pieces) < 15_000


def test_a_small_change_in_a_huge_text_is_found():
    filler = "Some words. " * 300_000
    [(_, pieces)] = diffs.diff(f"{filler}ten{filler}", f"{filler}ten!{filler}").fields

    assert ("ins", "ten!Some") in pieces
    assert sum(len(text) for _, text in pieces) < 1_000
