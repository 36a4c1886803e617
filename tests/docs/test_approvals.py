"""The page on requiring approval."""

from unittest.mock import Mock

import pytest
from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.template import engines
from django.urls import reverse

from durable_agent import Conflict, InvalidValue, start
from tests.admin.pages import Page
from tests.docs import markdown
from tests.docs.pages import follows


@follows("approvals.md")
def test_approvals(page, drained, admin_client, settings, tmp_path, django_user_model, capsys):
    page.given(payments=Mock(**{"refund.return_value": "re_1", "credit.return_value": "cr_1"}))
    for block in ("def refund", "def give_credit", "def decide", "urlpatterns"):
        page.run(block)
    assert drained(start(page.give_credit.s("A-17", 2000))).result == "cr_1"
    assert drained(start(page.give_credit.s("A-17", 2001))).approvals.get().quorum == 2

    page.run("def return_order")
    run = drained(page.names["run"])
    page.run("if may_decide(")
    asked, manager = page.pending, django_user_model.objects.create_superuser("manager")
    assert "Confirm your return {'content': 'Return order A-17?'}" in capsys.readouterr().out
    with pytest.raises(PermissionDenied):
        page.decide(manager, asked.pk, asked.digest, True)
    with pytest.raises(Conflict):
        page.decide(page.user, asked.pk, "another digest", True)
    page.decide(page.user, asked.pk, asked.digest, True)

    asked = drained(run).approvals.pending().get()
    with pytest.raises(InvalidValue):
        page.decide(manager, asked.pk, asked.digest, False)
    page.decide(manager, asked.pk, asked.digest, True, edits={"cents": 1000})
    assert drained(run).result == "re_1"
    page.payments.refund.assert_called_once_with("A-17", 1000)

    blocks = markdown.named("approvals.md").blocks
    base, override, form = (one.text for one in blocks if one.language == "html")
    (tmp_path / "durable_agent/approval").mkdir(parents=True)
    (tmp_path / "base.html").write_text("Our shop {% block content %}{% endblock %}")
    (tmp_path / "durable_agent/base.html").write_text(base)
    (tmp_path / "durable_agent/approval/page.html").write_text(override)
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": page.urlpatterns})

    run = drained(start(page.refund.s("A-17", 1250)))
    asked = run.approvals.get()
    url = reverse("durable:approval", args=[asked.pk])
    assert "Our shop Please confirm" in Page(admin_client.get(url)).text
    own = Page(HttpResponse(engines["django"].from_string(form).render({"approval": asked})))
    assert "Refund 1250 cents for order A-17?" in own.text
    answer = admin_client.post(url, {**own.forms[url], "decision": "approve"})
    assert (answer["Location"], drained(run).state) == ("/orders/", "completed")
