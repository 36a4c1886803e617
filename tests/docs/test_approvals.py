"""The page on approvals outside the admin."""

from asgiref.sync import async_to_sync
from django.http import HttpResponse
from django.template import engines
from django.urls import include, path, reverse

from tests.admin.pages import Page
from tests.docs import markdown
from tests.docs.pages import follows


@follows("approvals.md")
def test_approvals(page, durable, drained, admin_client, settings, tmp_path, django_user_model):
    blocks = markdown.named("approvals.md").blocks
    form, base, override = (one.text for one in blocks if one.language == "html")
    (tmp_path / "durable_agent/approval").mkdir(parents=True)
    (tmp_path / "base.html").write_text("Our shop {% block content %}{% endblock %}")
    (tmp_path / "durable_agent/base.html").write_text(base)
    (tmp_path / "durable_agent/approval/page.html").write_text(override)
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    page.given(path=path, include=include, reverse=reverse, User=django_user_model)
    page.run("urlpatterns")
    settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": page.urlpatterns})

    def ask():
        page.run('who="starter"')
        durable.stub(page.pay_refund, ["re_1"])
        run = drained(page.names["run"])
        page.run("url = reverse")
        page.given(digest_shown=page.approval.digest)
        return run

    run = ask()
    assert "Our shop Please confirm" in Page(admin_client.get(page.url)).text
    own = Page(HttpResponse(engines["django"].from_string(form).render(page.names)))
    assert "Refund 1250 cents for order A-17?" in own.text
    answer = admin_client.post(page.url, {**own.forms[page.url], "decision": "approve"})
    assert (answer["Location"], drained(run).state) == ("/orders/", "completed")

    run, shown = ask(), []
    page.given(show=lambda *values: shown.append(values))
    page.run("mine = ")
    assert shown == [("pay_refund", {"order": "A-17", "cents": 1250}, None, page.digest_shown)]
    django_user_model.objects.create_superuser("other")
    page.run("deciders = ")
    assert page.deciders == [page.user]
    page.run("approval = approve(")
    assert drained(run).state == "completed"

    run = ask()
    page.run("async def confirm")
    async_to_sync(page.confirm)(run, page.user, page.digest_shown)
    assert drained(run).state == "completed"
