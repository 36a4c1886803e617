"""Where a request goes, as read by the client that sends it."""

import re
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import unquote

from django.core.exceptions import ImproperlyConfigured

from durable_agent import extras
from durable_agent.senders.loopback import is_loopback

if TYPE_CHECKING:
    import httpx

_PORTS = {"https": 443, "http": 80}
_HOST = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*|[0-9a-f.]*:[0-9a-f:.]+")


def require_extra() -> None:
    for package in ("httpx", "standardwebhooks"):
        if not find_spec(package):
            raise ImproperlyConfigured(
                f"The HTTP senders need {package}, which is not installed. "
                + extras.how_to_install("http")
            )


def parse(text: str) -> "httpx.URL":
    """Refuses what two parsers, or a parser and a reviewer, might read differently.

    No error quotes the text, which may hold a credential.
    """
    require_extra()
    import httpx

    if not text.isprintable() or re.search(r"[ \\#]", text):
        raise ValueError("it holds a space, a backslash, a # or a hidden character. Escape that")
    if re.match(r"[^/]*//[^/?]*@", text):
        raise ValueError("it holds a user name or a password. Name a secret in `auth` instead")
    try:
        url = httpx.URL(text)
        url = httpx.URL(str(url))  # After "HTTPS:", a default port is dropped only the second time.
        is_host = bool(url.host and _HOST.fullmatch(_host(url).lower()))
    except (httpx.InvalidURL, UnicodeError):
        raise ValueError("it is not a URL. Write it like https://example.com/path") from None
    if url.scheme not in _PORTS or not is_host or not 0 < _port(url) < 65_536:
        raise ValueError(
            "its scheme, host or port is not valid. Write it like https://example.com/path, "
            "with no dot after the host"
        )
    if url.scheme != "https" and not is_loopback(_host(url)):
        raise ValueError("it would travel in the clear. Use https://")
    if ".." in re.split(r"[/\\;]", unquote(path(url))):
        raise ValueError("its path holds an escaped '..'. Write the path that it leads to")
    return url


def normal(text: str) -> str:
    """The one spelling that is reviewed and sent: lower case, punycode and no dot segments."""
    return str(parse(text))


def authority(url: "httpx.URL") -> str:
    """The host, and the port unless it is 443: the name by which the settings know it."""
    host = _host(url).lower()
    name = f"[{host}]" if ":" in host else host
    return name if _port(url) == 443 else f"{name}:{_port(url)}"


def listed(entry: str) -> str:
    """The authority that an entry of the settings stands for."""
    if not re.search(r"[/?]", entry):
        try:
            return authority(parse(f"https://{entry}"))
        except ValueError:
            pass
    raise ValueError("it is not a host. Write example.com or example.com:8443, with no wildcard")


def path(url: "httpx.URL") -> str:
    return url.raw_path.decode().partition("?")[0]


def _host(url: "httpx.URL") -> str:
    return url.raw_host.decode()


def _port(url: "httpx.URL") -> int:
    return _PORTS[url.scheme] if url.port is None else url.port
