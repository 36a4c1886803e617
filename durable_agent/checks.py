"""System checks, so that a wrong setting shows before the first run."""

import inspect
from collections.abc import Iterator
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any

from celery import current_app
from django.apps import apps
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.core.validators import validate_email
from django.db import connections, router

from durable_agent import conf, extras, registry
from durable_agent.evidence import keys
from durable_agent.models import Run
from durable_agent.rules.policies import Review
from durable_agent.slack import client as slack
from durable_agent.store import notices
from durable_agent.sweeper import links


@checks.register("durable_agent")
def check_settings(**_: Any) -> list[checks.CheckMessage]:
    try:
        return list(_values()) or [*_keys(), *_database(), *_visible(), *_alerts(), *_notices()]
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="durable_agent.E001")]


@checks.register("durable_agent", deploy=True)
def check_deployment(**_: Any) -> list[checks.CheckMessage]:
    """What can be detected of the production checklist."""
    if any(message.is_serious() for message in check_settings()):
        return []
    return [
        checks.Warning(finding, hint=hint, id=f"durable_agent.{code}")
        for code, applies, finding, hint in _risks()
        if applies
    ]


@checks.register("durable_agent", checks.Tags.database)
def check_durability(databases: Any = None, **_: Any) -> list[checks.CheckMessage]:
    """What the engine relies on, and only the server's own configuration can set."""
    if not databases or conf.DATABASE.raw() not in databases:
        return []
    connection = connections[conf.DATABASE()]
    if connection.vendor not in _DURABILITY:
        return []
    name, query, safe = _DURABILITY[connection.vendor]
    with connection.cursor() as cursor:
        cursor.execute(query)
        value = str(cursor.fetchone()[0])
    if value in safe:
        return []
    return [
        checks.Warning(
            f"The server of DATABASES[{connection.alias!r}] has {name} = {value}, so after a crash "
            "it can forget a call that was made, and that call would be made again.",
            hint=f"Set it to {safe[0]} in the server's configuration.",
            id="durable_agent.W009",
        )
    ]


_DURABILITY = {
    "postgresql": ("fsync", "SHOW fsync", ["on"]),
    "mysql": (
        "innodb_flush_log_at_trx_commit",
        "SELECT @@innodb_flush_log_at_trx_commit",
        ["1", "3"],
    ),
}


def _risks() -> Iterator[tuple[str, object, str, str]]:
    yield (
        "W003",
        connections[conf.DATABASE()].vendor == "sqlite",
        "Runs are stored in SQLite, which has one writer at a time and serves one machine.",
        "Point DURABLE_AGENT['DATABASE'] at PostgreSQL.",
    )
    yield (
        "W004",
        current_app.conf.task_always_eager,
        "Celery is in eager mode, so no sweeper fires timers or recovers crashed runs.",
        "Turn task_always_eager off, and run `celery worker`.",
    )
    yield (
        "W005",
        conf.SIGNING_KEY() is None,
        "Receipts are signed with a key that derives from SECRET_KEY, so replacing that one "
        "blocks unfinished runs and leaves receipts unverified.",
        "Set DURABLE_AGENT['SIGNING_KEY'], and put the present public key in TRUSTED_KEYS.",
    )
    yield (
        "W006",
        not (notices.media_for_waits() or conf.METRICS_SECRET()),
        "Nobody is told when a run waits for a person.",
        "Set ALERT_EMAILS, scrape the metrics with METRICS_SECRET, or receive needs_a_person.",
    )
    yield (
        "W007",
        conf.ALERT_EMAILS() and settings.SERVER_EMAIL == "root@localhost",
        "The e-mails to ALERT_EMAILS come from root@localhost, which most servers refuse.",
        "Set SERVER_EMAIL.",
    )
    yield (
        "W008",
        conf.METRICS_SECRET() and not find_spec("prometheus_client"),
        "METRICS_SECRET is set, and the metrics need prometheus-client, which is missing.",
        extras.how_to_install("prometheus"),
    )
    yield (
        "W010",
        conf.MAIL_REVIEWERS() and settings.DEFAULT_FROM_EMAIL == "webmaster@localhost",
        "The e-mails to reviewers come from webmaster@localhost, which most servers refuse.",
        "Set DEFAULT_FROM_EMAIL.",
    )
    for task in registry.all_tasks():
        review = getattr(task, "review", None)
        if isinstance(review, Review) and (review.mail or review.slack):
            for problem in _cannot_tell(in_slack=bool(review.slack)):
                yield "W011", True, f"The reviewers of {task.name} will not be told.", problem


def _values() -> Iterator[checks.CheckMessage]:
    known = [setting.name for setting in conf.ALL]
    for name in conf.configured():
        if name not in known:
            near = get_close_matches(str(name).upper(), known, n=1)
            yield checks.Error(
                f"DURABLE_AGENT has the unknown key {name!r}.",
                hint=f"Did you mean {near[0]!r}?" if near else f"The keys are {', '.join(known)}.",
                id="durable_agent.E002",
            )
    for setting in conf.ALL:
        if problem := setting.problem():
            yield checks.Error(problem, id="durable_agent.E003")


def _keys() -> Iterator[checks.CheckMessage]:
    try:
        keys.trusted()
    except ImproperlyConfigured as error:
        yield checks.Error(str(error), id="durable_agent.E004")


def _visible() -> Iterator[checks.CheckMessage]:
    yield from _function(conf.VISIBLE, "a user", "E010")


def _function(setting: conf.Setting[Any], argument: str, code: str) -> Iterator[checks.Error]:
    if (value := setting()) is None or (setting is conf.SITE_URL and conf.is_url(value)):
        return
    try:
        inspect.signature(conf.function(value)).bind(argument)
    except (ImportError, TypeError) as error:
        yield checks.Error(
            f"DURABLE_AGENT[{setting.name!r}] cannot be called with {argument}: {error}.",
            hint=f"Set it to {setting.expected}.",
            id=f"durable_agent.{code}",
        )


def _notices() -> Iterator[checks.CheckMessage]:
    yield from _function(conf.SITE_URL, "a run", "E010")
    yield from _function(conf.SLACK_USER, "a Slack user", "E010")
    if conf.SITE_URL() or conf.MAIL_REVIEWERS() or slack.is_configured():
        for problem in _cannot_tell(in_slack=slack.is_configured()):
            yield checks.Error(problem, id="durable_agent.E013")


def _cannot_tell(*, in_slack: bool) -> Iterator[str]:
    for check in [links.check, slack.check] if in_slack else [links.check]:
        try:
            check()
        except ImproperlyConfigured as error:
            yield str(error)


def _alerts() -> Iterator[checks.CheckMessage]:
    for address in conf.ALERT_EMAILS():
        try:
            validate_email(address)
        except ValidationError:
            yield checks.Error(
                f"DURABLE_AGENT['ALERT_EMAILS'] holds {address!r}, which is not an address.",
                hint='Give one bare address in each item, such as "oncall@example.com".',
                id="durable_agent.E011",
            )
    if conf.ALERT_EMAILS() and not conf.ADMIN_URL():
        yield checks.Warning(
            "DURABLE_AGENT has ALERT_EMAILS and no ADMIN_URL, so the e-mails will have no links.",
            hint=f"Set ADMIN_URL to {conf.ADMIN_URL.expected}.",
            id="durable_agent.W002",
        )


def _database() -> Iterator[checks.CheckMessage]:
    alias = conf.DATABASE()
    connection = connections[alias]
    options = connection.settings_dict["OPTIONS"]
    where = f"DATABASES[{alias!r}]"
    if connection.vendor not in ("postgresql", "mysql", "sqlite"):
        yield checks.Error(
            f"{where} is {connection.display_name}, which durable_agent does not support.",
            hint="Point DURABLE_AGENT['DATABASE'] at PostgreSQL, MySQL, MariaDB or SQLite.",
            id="durable_agent.E005",
        )
    if not connection.settings_dict["AUTOCOMMIT"]:
        yield checks.Error(
            f"{where} has AUTOCOMMIT off, so a checkpoint would not be committed.",
            hint="Turn it on, or point DURABLE_AGENT['DATABASE'] at an alias that has it on.",
            id="durable_agent.E006",
        )
    level = options.get("isolation_level", "read committed")
    if str(getattr(level, "name", level)).lower().replace("_", " ") not in ("read committed", "2"):
        yield checks.Error(
            f"{where} has the isolation level {level!r}, under which an approval or a resolution "
            "in a request's transaction can act on rows that have since changed.",
            hint="Remove the option: Django's default, read committed, is the one that is needed.",
            id="durable_agent.E007",
        )
    if any(name.startswith("durable_agent") for name in getattr(settings, "TENANT_APPS", ())):
        yield checks.Error(
            "durable_agent is in TENANT_APPS, but workers find runs only in the public schema.",
            hint="Move it to SHARED_APPS. Each run still works in its own tenant's schema.",
            id="durable_agent.E012",
        )
    stored = Run()
    stored._state.db = alias
    if not router.allow_migrate_model(alias, Run) or any(
        router.db_for_write(model, instance=stored) != alias
        for model in apps.get_app_config("durable_agent").get_models()
    ):
        yield checks.Error(
            f"A database router sends durable_agent's tables or writes elsewhere than {where}.",
            hint="Make the router return None for this app, or set DURABLE_AGENT['DATABASE'] to "
            "the alias that it chooses.",
            id="durable_agent.E008",
        )
    if connection.vendor == "sqlite" and (
        options.get("transaction_mode", "").upper() != "IMMEDIATE"
        or "WAL" not in options.get("init_command", "").upper()
    ):
        yield checks.Warning(
            f"{where} is SQLite with settings under which workers and pages lock each other out.",
            hint='Set its OPTIONS to {"transaction_mode": "IMMEDIATE", "timeout": 20, '
            '"init_command": "PRAGMA journal_mode=WAL"}.',
            id="durable_agent.W001",
        )
