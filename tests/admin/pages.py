"""The admin's URLs, and its pages as a person reads them."""

import re
from html.parser import HTMLParser

from django.apps import apps
from django.urls import reverse

from durable_agent.models import Activity, Approval, Operation, Receipt, Run, Step

MODELS = [Approval, Operation, Receipt, Run, Step]


def url(row, view="change"):
    return reverse(f"admin:durable_agent_{row._meta.model_name}_{view}", args=[row.pk])


def list_url(model):
    return reverse(f"admin:durable_agent_{model._meta.model_name}_changelist")


def app_index():
    return reverse("admin:app_list", args=["durable_agent"])


def everything_stored():
    models = apps.get_app_config("durable_agent").get_models()
    return {model.__name__: list(model.objects.order_by("pk").values()) for model in models}


def logged():
    entries = Activity.objects.all()
    return [(one.username, one.action, str(one.run_id or one.subject)) for one in entries]


class Page(HTMLParser):
    """`forms` maps each URL that a button posts to, to the fields as the page filled them in."""

    def __init__(self, response):
        super().__init__()
        self.response, self.status = response, response.status_code
        html = response.content.decode()
        # Without the CSRF token, whose random letters may spell a word that a test looks for.
        self.html = re.sub(r'(name="csrfmiddlewaretoken" value=")\w+', r"\1", html)
        self.links, self.tags, self.forms = set(), set(), {}
        self._words, self._action, self._fields, self._textarea = [], None, {}, None
        self.feed(html)
        self.text = re.sub(r"\s+", " ", "".join(self._words))

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.add(tag)
        if tag in ("dd", "div", "dt", "li", "small", "td", "th"):
            self._words.append(" ")
        elif tag == "a":
            self.links.add(attrs["href"])
        elif tag == "form":
            self._action, self._fields = attrs.get("action"), {}
        elif tag == "input" and "name" in attrs and attrs.get("type") != "checkbox":
            self._fields[attrs["name"]] = attrs.get("value", "")
        elif tag == "textarea":
            self._textarea = attrs["name"]
            self._fields[self._textarea] = ""
        elif tag == "button":
            self.forms[attrs.get("formaction", self._action)] = self._fields

    def handle_endtag(self, tag):
        self._textarea = None

    def handle_data(self, data):
        if self._textarea:
            self._fields[self._textarea] += data
        else:
            self._words.append(data)

    @property
    def rows(self):
        return list(self.response.context["cl"].result_list)


class Visitor:
    """A logged-in user, whose POSTs need the CSRF token of a page as a browser's would."""

    def __init__(self, client, user):
        self.client, self.user = client, user
        client.force_login(user)

    def open(self, address, **query):
        return Page(self.client.get(address, query))

    def press(self, page, row, action, **typed):
        """Send the form that `page` holds for this action, and follow the redirect."""
        address = url(row, action)
        return Page(self.client.post(address, {**page.forms[address], **typed}, follow=True))

    def do(self, row, action, **typed):
        return self.press(self.open(url(row)), row, action, **typed)

    def post(self, address, *, follow=False, **fields):
        """With a valid token, but with no form that offers it."""
        token = self.open(reverse("admin:index")).forms[reverse("admin:logout")]
        return Page(self.client.post(address, {**token, **fields}, follow=follow))
