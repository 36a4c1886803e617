"""What a list makes of the parameters in its address."""

import pytest
from django.contrib import admin

from durable_agent.models import Approval, Operation, Run
from tests.admin.pages import MODELS, Page, list_url
from tests.admin.test_bulk import choose, confirm
from tests.site.tasks import gather, main_job
from tests.support.world import started

pytestmark = pytest.mark.django_db(transaction=True)

FOREIGN = {"utm_source": "mail", "fbclid": "x", "__hstc": "1", "_to_field": "key", "e": "1"}


def test_parameters_of_trackers_change_no_list_and_are_not_passed_on(root):
    started(main_job())
    done = started(gather.s("Hi"))
    for model in MODELS:
        page = root.open(list_url(model), **FOREIGN)
        assert page.rows == root.open(list_url(model)).rows != []
        assert [link for link in page.links if "utm_source" in link] == []
    assert root.open(list_url(Run), state__exact="completed", **FOREIGN).rows == [done]


def test_a_filter_that_cannot_be_applied_shows_no_rows_and_says_so(root):
    run = started(main_job(), key="secret")
    for model, query, said in [
        (Run, {"key__startswith": "s"}, "no filter “key__startswith”"),
        (Run, {"state": "failed"}, "no filter “state”"),
        (Run, {"task": "deliver"}, "no filter “task”"),
        (Operation, {"run_id": run.pk}, "no filter “run_id”"),
        (Run, {"since": "1y"}, "a value that it does not take"),
        (Run, {"q": "\x00"}, "a value that it does not take"),
        (Run, {"after": "x"}, "a value that it does not take"),
        (Approval, {"careful__exact": "x"}, "a value that it does not take"),
        (Run, {"confirm": "cancel", "rows": "x"}, "which rows were chosen"),
        (Approval, {"confirm": "approve_selected", "rows": "9" * 30}, "which rows were chosen"),
    ]:
        page = root.open(list_url(model), **query)
        assert (page.status, said in page.text) == (400, True), query
        assert "result_list" not in page.html


def test_no_filter_shows_rows_for_a_value_that_it_does_not_know(root):
    started(main_job())
    for model in MODELS:
        request = root.open(list_url(model)).response.wsgi_request
        for name in admin.site.get_model_admin(model).filter_names(request):
            page = root.open(list_url(model), **{name: "nonsense"})
            assert page.status == 400 or page.rows == [], (model, name)


def test_an_address_cannot_call_an_action_that_a_site_has_added(root, monkeypatch):
    def wipe(pages, request, rows):
        pytest.fail("It was called.")

    monkeypatch.setattr(admin.site.get_model_admin(Run), "actions", [wipe])
    answer = root.client.get(list_url(Run), {"confirm": "wipe", "rows": "all"}, follow=True)
    assert "offers you no such action" in Page(answer).text


def test_a_sites_own_form_can_pick_a_run_from_the_list(root):
    run = started(main_job())
    page = root.open(list_url(Run), _to_field="id", _popup="1")  # As `raw_id_fields` opens it.
    assert f'data-popup-opener="{run.pk}"' in page.html


def test_a_page_gives_its_own_warning_once_after_a_form_came_too_late(root):
    started(main_job())
    page = Page(root.client.get(list_url(Run), {"channel": "nowhere", "unsent": 1}, follow=True))
    said = [str(one) for one in page.response.context["messages"]]
    assert (len(said), "Nothing was done" in said[0], "nowhere" in said[1]) == (2, True, True)


def test_the_form_that_names_a_runs_customer_leads_back_to_that_run(root):
    page = f"{list_url(Run)}erase-customer/?run={started(main_job(), about='T-1').pk}"
    assert page in Page(root.client.get(page)).forms


def test_select_all_acts_on_the_matches_that_were_shown_and_on_no_later_one(root):
    shown, _ = started(main_job(), about="T-1"), started(main_job(), about="T-2")
    page = choose(root, f"{list_url(Run)}?q=T-1&utm_source=mail", "cancel")
    started(main_job(), about="T-1")
    assert "Cancelled 1 run" in confirm(root, page).text
    assert list(Run.objects.filter(state="cancelled")) == [shown]
