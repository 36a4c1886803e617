"""A file is shown by its name, type and size, and only the approval's readers can download it."""

import random
import re
from io import StringIO

import pytest
from django.contrib import admin
from django.core.management import call_command
from django.db.models import Q
from django.test import Client
from django.urls import path

import durable_agent
from durable_agent import Review, SendTask, StepTask, codec
from durable_agent.admin.inbox.diffs import diff
from durable_agent.codec.files import files_in
from durable_agent.models import Approval
from durable_agent.reports.messages import as_text
from durable_agent.senders import Attachment, Email, send_email
from durable_agent.templatetags.durable_values import readable
from tests.admin.browser import PHONE, fits
from tests.admin.conftest import browse, root, site, visitor  # noqa: F401  Fixtures.
from tests.admin.pages import Page, list_url, url
from tests.conftest import on_sqlite
from tests.support.world import drain, pending, started

# ruff: noqa: F811

urlpatterns = [path("admin/", admin.site.urls)]  # A site that has not included our URLs.

PDF = b"%PDF-1.4\n" + random.Random(0).randbytes(204_791)
SCRIPT = b"<script>document.title = 'ran'</script>"
EMAIL = {"to": "ada@example.com", "subject": "Your invoice", "body": "It is attached."}
FILES = [("invoice.pdf", PDF, "application/pdf"), ("Übersicht <b>.html", SCRIPT, "text/html")]


def mail_with_files(files=FILES, **options):
    email = EMAIL | {"attachments": files, "headers": {"In-Reply-To": "<m1@example.com>"}}
    return pending(started(send_email.s(email), **options))


def own_page(approval):
    return f"/durable/approvals/{approval.pk}/"


def links_on(page):
    return re.findall(r'href="([^"]+)">Download<', page.html)


def both_links(approval):
    admins = f"{list_url(Approval)}{approval.pk}/files/1"
    return [f"{own_page(approval)}files/1", admins]


@on_sqlite
@pytest.mark.parametrize("address", [url, own_page], ids=["admin", "own page"])
def test_a_reviewer_sees_each_file_and_header_and_downloads_the_files(database, visitor, address):
    reviewer = visitor("decide_approval")

    page = reviewer.open(address(mail_with_files()))

    assert "In-Reply-To <m1@example.com> 2 attachments" in page.text
    assert "invoice.pdf application/pdf · 200.0 KB Download" in page.text
    assert "Übersicht <b>.html text/html · 39 bytes Download" in page.text
    assert len(page.html) < 30_000
    pdf, html = map(reviewer.client.get, links_on(page))
    assert (pdf.content, html.content) == (PDF, SCRIPT)
    assert (
        html["Content-Disposition"] == "attachment; filename*=utf-8''%C3%9Cbersicht%20%3Cb%3E.html"
    )
    assert html["Content-Type"] == "application/octet-stream"
    assert html["X-Content-Type-Options"] == "nosniff"
    assert html["Content-Security-Policy"] == "sandbox; default-src 'none'"
    assert "no-store" in html["Cache-Control"]


@on_sqlite
@pytest.mark.urls(__name__)
def test_the_admin_needs_no_other_urls_even_when_approving_many(database, root):
    approval = mail_with_files()

    many = root.post(
        list_url(Approval), action="approve_selected", _selected_action=approval.pk, follow=True
    )

    assert links_on(many) == links_on(root.open(url(approval)))
    assert root.client.get(links_on(many)[0]).content == PDF


@on_sqlite
def test_only_whoever_may_read_the_page_gets_its_files(
    database, visitor, configure, django_user_model
):
    approval = mail_with_files(labels={"tenant": "acme"})
    reviewer, other_tenant, stranger = (
        visitor("decide_approval"),
        visitor("decide_approval"),
        Client(),
    )
    stranger.force_login(django_user_model.objects.create_user("stranger"))
    configure(
        VISIBLE=lambda user: Q(labels__tenant="shop" if user == other_tenant.user else "acme")
    )

    def statuses(client):
        return [client.get(link).status_code for link in both_links(approval)]

    assert statuses(reviewer.client) == [200, 200]
    assert statuses(visitor("view_approval", "view_payload").client) == [200, 200]
    assert statuses(Client()) == [302, 302]
    assert statuses(stranger) == [404, 302]
    assert statuses(other_tenant.client) == [404, 404]
    assert statuses(visitor("view_approval").client) == [404, 404]
    assert statuses(visitor("view_payload").client) == [404, 403]
    for link in both_links(approval):
        assert reviewer.client.post(link).status_code in (403, 405)
        assert reviewer.client.get(link + "0").status_code == 404

    durable_agent.cancel(approval.run)
    drain()
    durable_agent.erase(approval.run)
    assert statuses(reviewer.client) == [410, 410]


@on_sqlite
def test_a_customer_gets_the_files_of_a_task_of_the_sites_own(
    database, task, client, django_user_model
):
    def post(scans: dict, filename: str, letter: bytes) -> None:
        """Never called."""

    customer = django_user_model.objects.create_user("customer")
    review = Review(who=lambda user, run: user == customer, editable=["scans", "filename"])
    posting = task(SendTask, post, review=review, preview=lambda: [{"proof": b"\x89PNG"}])
    name = "../..\\a\r\nSet-Cookie: b\u202efdp\ud800.exe"
    approval = pending(started(posting.s({"pages": [{b"one"}, (PDF, 2)]}, name, SCRIPT)))
    client.force_login(customer)

    page = Page(client.get(own_page(approval)))

    assert "invisible characters" in page.text
    assert "scans holds a file, so it cannot be edited here" in page.text
    assert len(page.html) < 30_000
    answers = map(client.get, links_on(page))
    assert {one.content: one["Content-Disposition"].split('"')[1] for one in answers} == {
        PDF: "file-1.pdf",
        SCRIPT: "a__Set-Cookie: b_fdp_.exe",
        b"one": "file-3.bin",
        b"\x89PNG": "file-4.png",
    }


@on_sqlite
def test_no_page_or_command_spells_out_a_file(database, root, task):
    def draft(scan: bytes) -> Email:
        return Email(**EMAIL, attachments=[Attachment("scan.pdf", scan)])

    run = started(task(StepTask, draft).s(b"%PDF" * 50) | send_email.s())
    approval, shown = pending(run), StringIO()
    call_command("durable", "show", str(run.pk), stdout=shown)
    rows = [run, run.steps.first(), approval, approval.operation]

    texts = [*(root.open(url(row)).text for row in rows), shown.getvalue()]

    assert all("scan.pdf" in text and "200 bytes" in text for text in texts)
    texts.append(root.open(list_url(Approval)).text)
    assert "scan.pdf · [file] · application/pdf" in texts[-1]
    assert not any("%PDF" in text or "JVBER" in text for text in texts)


@on_sqlite
def test_an_edit_of_the_body_keeps_the_files_and_shows_no_change_in_them(
    database, root, mailoutbox
):
    approval = mail_with_files()

    root.do(approval, "approve", **{"edit:email.body": "Here it is."})
    drain()

    changes = root.open(url(Approval.objects.latest("pk"))).response.context["changes"]
    assert [path for _, found in changes["diffs"] for path, _ in found.fields] == ["email.body"]
    assert (mailoutbox[0].body, mailoutbox[0].attachments[0]) == ("Here it is.", FILES[0])


def test_a_file_with_other_bytes_of_the_same_size_shows_as_changed():
    before, after = ([["a.pdf", PDF + end], {b"same"}] for end in (b"1", b"2"))

    [(where, pieces)] = diff(before, after).fields

    assert (where, pieces[0]) == ("0", ("same", "a.pdf (200.0 KB), SHA-256 "))
    assert [(kind, len(text)) for kind, text in pieces[1:]] == [("del", 64), ("ins", 64)]


@pytest.mark.parametrize(
    ("value", "summaries"),
    [
        (b"", ["file (0 bytes)"]),
        (("a.csv", b"1", "text/csv"), ["a.csv (text/csv, 1 byte)"]),
        (
            {"name": "a.png", "data": b"1", "content_type": "image/png"},
            ["a.png (image/png, 1 byte)"],
        ),
        ({"name": "Ada", "type": "refund", "receipt": b"1"}, ["file (1 byte)"]),
        ({"filename": "a.pdf", "front": b"1", "back": b"12"}, ["file (1 byte)", "file (2 bytes)"]),
        ({b"key": [{(b"1", 2)}]}, ["file (3 bytes)", "file (1 byte)"]),
    ],
    ids=range(6),
)
def test_any_bytes_are_a_file_and_are_named_only_by_what_must_be_their_name(value, summaries):
    assert list(map(str, files_in(value))) == summaries
    assert readable(value).count('class="da-file"') == len(summaries)


def test_a_conversation_and_a_remark_sum_up_a_file_too():
    assert as_text(codec.encode({"scan": PDF})) == '{"scan": file (200.0 KB)}'
    assert as_text({"$bytes": "abc"}) == '{"$bytes": "abc"}'
    noted = {"$noted": [{}, {"state": {"_scan": codec.encode(PDF)}}]}
    assert list(codec.remarks(noted)) == [("", "has _scan = file (200.0 KB)")]


def test_a_browser_saves_a_file_and_never_opens_it(browse, reviewer):
    approval = mail_with_files([*FILES, ("x" * 250 + ".csv", "1,2")])
    for address in (url(approval), own_page(approval)):
        page = browse(reviewer, address, width=PHONE)
        assert fits(page)

        with page.expect_download() as saving:
            page.get_by_role("link", name="Download").nth(1).click()

        assert saving.value.suggested_filename == "Übersicht _b_.html"
        assert (saving.value.path().read_bytes(), page.url.endswith(address)) == (SCRIPT, True)
