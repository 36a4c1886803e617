"""What the reviewer sees is what is sent: nothing is markup, hidden or cut off."""

import json
import re
from datetime import date
from decimal import Decimal
from html import unescape

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from durable_agent import SendTask, api, codec
from durable_agent.admin.inbox.excerpts import excerpt
from durable_agent.codec import MAX_DEPTH
from durable_agent.models import Approval, Run
from durable_agent.templatetags.durable_values import readable, visible
from tests.admin.pages import MODELS, app_index, list_url, url
from tests.support.world import drain, pending, started

MARKUP = "</textarea></title>\"'><blink>{}</blink>"
ANY_TEXT = st.text(st.characters(exclude_categories=[]))


@pytest.fixture
def send(task, provider):
    def send(content):
        return provider.call("send", content)

    return lambda content, **options: task(SendTask, send, **options).s(content)


@pytest.mark.usefixtures("database")
def test_markup_stays_text_on_every_page(root, send, provider):
    marked = MARKUP.format
    root.user.username = marked("user")
    root.user.save()
    provider.after("send", OSError(marked("error")))
    signature = send(
        {marked("name"): [marked("payload")]},
        preview=lambda content: marked("preview"),
        channel=marked("channel"),
    )
    run = started(signature, key=marked("key"), by=root.user, labels={"a": marked("label")})
    approval = pending(run)
    pages = [root.do(approval, "approve", digest="", note=marked("typed"))]
    assert pages[0].forms[url(approval, "approve")]["note"] == marked("typed")
    root.do(approval, "approve", note=marked("note"))
    drain()
    operation = run.operations.get()
    pages.append(root.do(operation, "happened", ref=marked("typed"), result=marked("typed")))
    root.do(operation, "happened", ref=marked("ref"), result=json.dumps(marked("result")), note="x")
    drain()
    api.pause(marked("channel"))
    pages += [root.open(app_index()), root.open(list_url(Approval), state="all")]
    pages.append(root.open(list_url(Run), q=marked("key")))
    for model in MODELS:
        pages += [root.open(list_url(model)), *(root.open(url(row)) for row in model.objects.all())]

    assert not any("blink" in page.tags for page in pages)
    everything = " ".join(page.text for page in pages)
    places = "user error name payload preview channel key label note ref result"
    for place in places.split():
        assert marked(place) in everything


@pytest.mark.usefixtures("database")
def test_invisible_characters_are_shown_and_sent_as_they_are(root, send, provider):
    content = {"to\u200b": "pay \u202e001\u202c\0 \ud800 now"}
    provider.after("send", OSError("bad \udfff\0"))
    run = started(send(content, preview=lambda content: "\U000e0041"), key="k\ud800")
    approval = pending(run)

    page = root.open(url(approval))
    assert "There are invisible characters below." in page.text
    assert "toU+200B pay U+202E001U+202C U+0000 U+D800 now" in page.text
    assert "Preview U+E0041" in page.text
    assert "U+202E001" in root.open(list_url(Approval)).text

    root.press(page, approval, "approve", note="\0")
    drain()
    assert provider.received["send"] == [content]
    for model in MODELS:
        for address in [list_url(model), *map(url, model.objects.all())]:
            page = root.open(address)
            assert (page.status, re.findall("[\0\u200b\u202e]", page.html)) == (200, [])


@pytest.mark.django_db(transaction=True)
def test_long_and_deep_content_is_shown_whole(root, send):
    deep = "the bottom"
    for _ in range(MAX_DEPTH - 4):
        deep = {"in": deep}
    long = "A line.\n" * 100_000 + "The last line."

    page = root.open(url(pending(started(send([long, deep])))))

    assert long in page.html
    assert "the bottom" in page.text
    assert "invisible characters" not in page.text


@pytest.mark.parametrize("hidden", "\0\x1b\r\x7f\x85\xa0\xad\u034f\u2028\u2066\u3164\ufe0f\ufeff")
def test_each_kind_of_invisible_character_is_marked(hidden):
    assert f">U+{ord(hidden):04X}</span>" in visible(f"a{hidden}b")


def test_ordinary_text_in_any_script_is_left_alone():
    text = "Grüße, שלום, 你好, नमस्ते 🙂\n\t£5\r\n"
    assert visible(text) == text


@given(ANY_TEXT)
def test_the_text_can_be_read_back_from_what_is_shown(text):
    shown = visible(text).encode().decode()
    parts = re.split(r"<span [^>]*>([^<]*)</span>", shown)
    parts[0::2] = map(unescape, parts[0::2])
    parts[1::2] = ["".join(chr(int(c[2:], 16)) for c in mark.split()) for mark in parts[1::2]]
    assert "".join(parts) == text


def test_values_that_differ_look_different():
    values = [1, "1", [1], {1}, {1: 1}, {"1": 1}, None, "None", "", " ", [], {}, b"1", True]
    values += [Decimal("1.50"), date(2030, 1, 2)]
    assert len({readable(value) for value in values}) == len(values)


@given(st.dictionaries(ANY_TEXT, ANY_TEXT), st.integers(0, 200))
def test_an_excerpt_survives_a_cut_anywhere(content, cut):
    assert len(excerpt(json.dumps(content, separators=",:")[:cut])) <= 200


def test_an_excerpt_leaves_out_what_is_noted_about_a_value():
    class Line(BaseModel):
        sku: str
        count: int = 1

    content = {"lines": (Line(sku="A-1"), Line(sku="B-2", count=3)), "note": "Thanks"}

    assert excerpt(codec.dumps(codec.encode(content))) == "A-1 · 1 · B-2 · 3 · Thanks"


def test_an_excerpt_holds_values_and_shows_that_it_is_cut():
    assert excerpt('{"a":{"to":"Ada \\"A\\"","cents":-5,"body":"Hi\\nthere"}}') == (
        'Ada "A" · -5 · Hi there'
    )
    assert excerpt('{"body":"' + "x" * 991).endswith("x…")
