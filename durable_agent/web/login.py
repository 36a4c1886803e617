"""Sending a visitor to the site's login page. This app has no login form of its own, since one
would be a way around a site's single sign-on or second factor.
"""

from contextlib import suppress

from django.conf import global_settings, settings
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest
from django.urls import NoReverseMatch, is_valid_path, reverse
from django.utils.translation import get_language


def login_url(request: HttpRequest) -> str | None:
    """Where to sign in and then come back to this page. None if the site has no such place."""
    url = _login_page(getattr(request, "urlconf", None))
    if url is None:
        return None
    is_ours = url.startswith("/") or "/" not in url  # A path, or the name of a view.
    back = request.get_full_path() if is_ours else request.build_absolute_uri()
    return redirect_to_login(back, url).url


def _login_page(urlconf: str | None) -> str | None:
    """Django's default `LOGIN_URL` leads nowhere on a site whose only login is the admin's."""
    url = str(settings.LOGIN_URL)
    paths = (url, f"/{get_language()}{url}")  # The second is for `i18n_patterns`.
    if url != global_settings.LOGIN_URL or any(is_valid_path(one, urlconf) for one in paths):
        return url
    with suppress(NoReverseMatch):
        return reverse("admin:login")
    return None
