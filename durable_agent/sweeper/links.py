"""The address of the page on which an approval is decided, for a message that leaves the site."""

from django.core.exceptions import ImproperlyConfigured
from django.urls import NoReverseMatch, get_script_prefix, reverse

from durable_agent import conf
from durable_agent.models import Approval
from durable_agent.sweeper import outbox


def to_approval(approval: Approval) -> str:
    site = _site()
    if not conf.is_url(site):
        site = outbox.ask_site("SITE_URL", conf.function(site), approval.run)
        if not conf.is_url(site):
            raise ImproperlyConfigured(
                f"DURABLE_AGENT['SITE_URL'] gave {site!r}. Return the site's address for the run, "
                'such as "https://example.com".'
            )
    return f"{str(site).rstrip('/')}/{_path(approval.pk)}"


def check() -> None:
    """Raise if no link can be made."""
    _site()
    _path(1)


def _site() -> object:
    if (site := conf.SITE_URL()) is None:
        raise ImproperlyConfigured(
            "Reviewers cannot be sent a link, since DURABLE_AGENT has no SITE_URL. "
            f"Set it to {conf.SITE_URL.expected}."
        )
    return site


def _path(pk: int) -> str:
    """Without the script prefix, which only a request's thread knows. `SITE_URL` includes it."""
    try:
        return reverse("durable:approval", args=[pk]).removeprefix(get_script_prefix())
    except (NoReverseMatch, AttributeError):  # The second is for a project with no ROOT_URLCONF.
        raise ImproperlyConfigured(
            "Reviewers cannot be sent a link, since the project's URLs lack the approval's page. "
            'Add path("durable/", include("durable_agent.urls")) to ROOT_URLCONF.'
        ) from None
