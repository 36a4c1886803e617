"""The `DURABLE_AGENT` settings. Each is a callable that reads its current value."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

T = TypeVar("T")

# `settings` keeps each value that has been read as an attribute of its own, until it is changed.
_ALREADY_READ = vars(settings)


@dataclass(frozen=True)
class Setting(Generic[T]):
    """One key of `DURABLE_AGENT`. Calling it gives the value, or raises if that is not valid."""

    name: str
    default: T
    accepts: Callable[[Any], bool]
    expected: str

    def __call__(self) -> T:
        value = self.raw()
        if not self.accepts(value):
            raise ImproperlyConfigured(self.problem())
        return cast(T, value)

    def raw(self) -> object:
        return configured().get(self.name, self.default)

    def problem(self) -> str | None:
        """What is wrong with the value, in a sentence that never quotes a secret."""
        value = self.raw()
        if self.accepts(value):
            return None
        is_secret = any(word in self.name for word in ("KEY", "SECRET", "TOKEN"))
        found = f"a {type(value).__name__}" if is_secret else repr(value)
        return f"DURABLE_AGENT[{self.name!r}] is {found}. Set it to {self.expected}."


def configured() -> Mapping[str, object]:
    """The `DURABLE_AGENT` dict as it is now."""
    values = _django_setting("DURABLE_AGENT")
    if not isinstance(values, dict):
        raise ImproperlyConfigured(f"DURABLE_AGENT is a {type(values).__name__}. Make it a dict.")
    return values


def _django_setting(name: str) -> Any:
    """As `getattr(settings, name, {})`, whose lazy wrapper would cost each step a tenth more.

    A cache of our own would miss `mock.patch.object(settings, ...)`, which sends no signal.
    """
    return _ALREADY_READ[name] if name in _ALREADY_READ else getattr(settings, name, {})


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= 86_400


def _is_strings(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def _matches(pattern: str, value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(pattern, value) is not None


def is_url(value: Any) -> bool:
    """Whether it is an address that a path can follow, with nothing in it that ends a link."""
    return _matches(r"https?://[^\s<>|?#/][^\s<>|?#]*", value)


def _is_function(value: Any) -> bool:
    return callable(value) or _matches(r"\w+(\.\w+)+", value)


def function(value: Any) -> Callable[..., Any]:
    """The function that a setting gives, either itself or by its dotted path."""
    return cast(Callable[..., Any], import_string(value) if isinstance(value, str) else value)


_SECONDS = "a number of seconds above 0, up to a day"

SEND_ENABLED = Setting("SEND_ENABLED", False, lambda v: type(v) is bool, "True or False")
"""Whether this process may send. Only `True` itself opens sending. Paid calls do not need it."""

LEASE_SECONDS = Setting("LEASE_SECONDS", 30.0, _is_seconds, _SECONDS)
"""How long a silent worker keeps a run, unless a sweeper sees that it died.

A silent worker counts as alive for as long, up to 30 seconds.
"""

SWEEP_SECONDS = Setting("SWEEP_SECONDS", 1.0, _is_seconds, _SECONDS)
"""The pause between two passes of a worker's sweeper."""

BACKLOG_SECONDS = Setting("BACKLOG_SECONDS", 300.0, _is_seconds, _SECONDS)
"""How long a queue's next run may wait before the health check fails and the admin warns."""

DATABASE = Setting(
    "DATABASE",
    "default",
    lambda v: isinstance(v, str) and v in _django_setting("DATABASES"),
    "one of the aliases in DATABASES",
)
"""The alias in `DATABASES` that holds the runs. Migrate it with `migrate --database`."""

# Even with every byte escaped, the default fits MariaDB's default packet of 16 MiB.
MAX_VALUE_BYTES = Setting(
    "MAX_VALUE_BYTES", 8_000_000, lambda v: type(v) is int and v > 0, "a number of bytes above 0"
)
"""The largest input, payload or result, as JSON. With `STORAGE`, the default is 250,000,000.

On MariaDB and MySQL, keep it under half of `max_allowed_packet`.
"""

BULK_LIMIT = Setting(
    "BULK_LIMIT", 1_000, lambda v: type(v) is int and v > 0, "a number of rows above 0"
)
"""The most rows that one bulk action takes, in the admin or in a command."""

MAX_PAID_CALLS = Setting(
    "MAX_PAID_CALLS", 500, lambda v: type(v) is int and v > 0, "a number of calls above 0"
)
"""The most paid calls of a run and its children, unless its `Budget` gives `calls`."""

MAX_STEPS_AT_ONCE = Setting(
    "MAX_STEPS_AT_ONCE", 20, lambda v: type(v) is int and v > 0, "a number of steps above 0"
)
"""The most steps of one run that run at the same time. Each that uses the ORM has a connection."""

STORAGE: Setting[str | None] = Setting(
    "STORAGE",
    None,
    lambda v: v is None or (isinstance(v, str) and v in settings.STORAGES),
    "one of the aliases in STORAGES",
)
"""An alias in `STORAGES`. Values over 100,000 bytes go there, and the database holds their hash.

Every worker and web process needs it, and it must not be public. It must support `listdir` and
`delete`, for pruning and erasing. If a write fails, a value that fits stays in the database. If a
read fails, the run waits as `held`.
"""

SIGNING_KEY: Setting[str | None] = Setting(
    "SIGNING_KEY",
    None,
    lambda v: v is None or isinstance(v, str),
    "the PEM text of an Ed25519 private key",
)
"""An Ed25519 private key as PEM text, which signs receipts. Without it, `SECRET_KEY` gives one."""

TRUSTED_KEYS: Setting[Sequence[str]] = Setting(
    "TRUSTED_KEYS", (), _is_strings, "a list of Ed25519 public keys as PEM text"
)
"""More Ed25519 public keys to trust, as PEM text, such as those of your earlier signing keys."""

ALLOWED_SENDERS: Setting[Sequence[str] | None] = Setting(
    "ALLOWED_SENDERS",
    None,
    lambda v: v is None or _is_strings(v),
    'a list of addresses or domains, such as ["help@example.com", "@example.org"]',
)
"""The addresses and `@domains` that mail may come from. Without it, only `DEFAULT_FROM_EMAIL`."""

HTTP_HOSTS: Setting[Mapping[str, Any]] = Setting(
    "HTTP_HOSTS",
    {},
    lambda v: isinstance(v, dict),
    'a dict from each allowed host to its options, such as {"api.example.com": {}}',
)
"""The hosts that `send_http` and `send_webhook` may reach, each with a dict of its options."""

HTTP_SECRETS: Setting[Mapping[str, Any]] = Setting(
    "HTTP_SECRETS",
    {},
    lambda v: isinstance(v, dict),
    'a dict from each name to its secret, such as {"crm": {"value": ..., "hosts": [...]}}',
)
"""The secrets that `send_http` and `send_webhook` may use, by name, each with its hosts."""

VISIBLE: Setting[Callable[[Any], Any] | str | None] = Setting(
    "VISIBLE",
    None,
    lambda v: v is None or callable(v) or isinstance(v, str),
    "a function from a user to a Q over runs, or its dotted path",
)
"""A function from a user to a `Q` over the runs that they may see, or its dotted path.

It limits every page, count, search and function that has a user.
"""

TENANT_LABEL = Setting(
    "TENANT_LABEL",
    "tenant",
    lambda v: isinstance(v, str) and bool(v),
    "the name of the label that holds a run's tenant",
)
"""The label that names a run's tenant. Start keys and business keys count within a tenant."""

ENCRYPTION_KEYS: Setting[Sequence[str]] = Setting(
    "ENCRYPTION_KEYS",
    (),
    lambda v: _is_strings(v) and all(len(secret) >= 32 for secret in v),
    "a list of random secrets of at least 32 characters, of which the first encrypts",
)
"""Random secrets of at least 32 characters. The first encrypts payloads, and all decrypt."""

METRICS_SECRET: Setting[str | None] = Setting(
    "METRICS_SECRET",
    None,
    lambda v: v is None or (isinstance(v, str) and len(v) >= 16),
    "a bearer token of at least 16 characters",
)
"""A bearer token of at least 16 characters, for the metrics and the health check's details."""

ALERT_EMAILS: Setting[Sequence[str]] = Setting(
    "ALERT_EMAILS", (), _is_strings, "a list of addresses to tell when something waits"
)
"""The addresses that get a digest of what waits for a person."""

ADMIN_URL: Setting[str | None] = Setting(
    "ADMIN_URL",
    None,
    lambda v: v is None or (isinstance(v, str) and v.startswith(("https://", "http://"))),
    'the address of the admin, such as "https://example.com/admin/"',
)
"""Where the digest and `needs_a_person` link to, such as `"https://example.com/admin/"`."""

SITE_URL: Setting[str | Callable[[Any], str] | None] = Setting(
    "SITE_URL",
    None,
    lambda v: v is None or is_url(v) or _is_function(v),
    'the address of the site, such as "https://example.com", or a function from a run to that',
)
"""Where links to an approval's page lead, such as `"https://example.com"`.

It may also be a function from a run to that address, or the function's dotted path.
"""

MAIL_REVIEWERS = Setting("MAIL_REVIEWERS", False, lambda v: type(v) is bool, "True or False")
"""Whether to mail the reviewers of each review whose `who` is a permission."""

SLACK_BOT_TOKEN: Setting[str | None] = Setting(
    "SLACK_BOT_TOKEN",
    None,
    lambda v: v is None or _matches(r"[!-~]+", v),
    "the Slack app's bot token, which begins with xoxb-",
)
"""The Slack app's token. Set it together with `SLACK_SIGNING_SECRET` and `SLACK_WORKSPACE`."""

SLACK_SIGNING_SECRET: Setting[str | None] = Setting(
    "SLACK_SIGNING_SECRET",
    None,
    lambda v: v is None or _matches(r"[!-~]{16,}", v),
    "the Slack app's signing secret",
)
"""The Slack app's signing secret, by which each click is checked."""

SLACK_WORKSPACE: Setting[str | None] = Setting(
    "SLACK_WORKSPACE",
    None,
    lambda v: v is None or _matches(r"T[A-Z0-9]+", v),
    'the id of the Slack workspace, such as "T0123ABCD"',
)
"""The id of the Slack workspace whose members may decide, such as `"T0123ABCD"`."""

SLACK_USER: Setting[Callable[[Any], Any] | str | None] = Setting(
    "SLACK_USER",
    None,
    lambda v: v is None or _is_function(v),
    "a function from Slack's user object to a user or None, or its dotted path",
)
"""A function from whoever clicks in Slack to a user or `None`, or its dotted path.

Without it, they are matched by their e-mail address.
"""

SLACK_API_URL = Setting(
    "SLACK_API_URL", "https://slack.com/api/", is_url, "the address of Slack's Web API"
)
"""The address of Slack's Web API."""

ALL: tuple[Setting[Any], ...] = (
    SEND_ENABLED,
    LEASE_SECONDS,
    SWEEP_SECONDS,
    BACKLOG_SECONDS,
    DATABASE,
    MAX_VALUE_BYTES,
    BULK_LIMIT,
    MAX_PAID_CALLS,
    MAX_STEPS_AT_ONCE,
    STORAGE,
    SIGNING_KEY,
    TRUSTED_KEYS,
    ALLOWED_SENDERS,
    HTTP_HOSTS,
    HTTP_SECRETS,
    VISIBLE,
    TENANT_LABEL,
    ENCRYPTION_KEYS,
    METRICS_SECRET,
    ALERT_EMAILS,
    ADMIN_URL,
    SITE_URL,
    MAIL_REVIEWERS,
    SLACK_BOT_TOKEN,
    SLACK_SIGNING_SECRET,
    SLACK_WORKSPACE,
    SLACK_USER,
    SLACK_API_URL,
)


def max_value_bytes() -> int:
    """With a storage, large values do not go through the database, and the default is higher."""
    values = configured()
    if MAX_VALUE_BYTES.name in values:
        return MAX_VALUE_BYTES()
    return 250_000_000 if values.get(STORAGE.name) else MAX_VALUE_BYTES.default
