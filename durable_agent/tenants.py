"""Whose work a run is. Its labels say so, and its keys count only within that tenant.

A site names its tenants with a label of its own, with django-tenants' schemas, or with both.
django-tenants is never imported: its connection has the attributes that are read here.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from django.conf import settings
from django.db import connections

from durable_agent import conf

SCHEMA_HEADER = "_schema_name"  # In which tenant-schemas-celery carries the schema.
SCHEMA_LABEL = "schema_name"


class Tenant(NamedTuple):
    """Either part may be empty. With both empty, it stands for the runs that have no tenant."""

    schema: str = ""
    name: str = ""

    @classmethod
    def of(cls, labels: Mapping[str, Any]) -> Self:
        """As text, since a command gives "7" where code gives 7."""
        schema = str(labels.get(SCHEMA_LABEL, ""))
        return cls("" if _is_public(schema) else schema, str(labels.get(conf.TENANT_LABEL(), "")))

    def is_known_to_differ_from(self, other: Self) -> bool:
        return any(a and b and a != b for a, b in zip(self, other, strict=True))


NO_TENANT = Tenant()


def labels_from(headers: Mapping[str, Any]) -> dict[str, str]:
    """The labels for the tenant that a message's headers name."""
    label = conf.TENANT_LABEL()
    named = {SCHEMA_LABEL: headers.get(SCHEMA_HEADER), label: headers.get(label)}
    return {name: str(value) for name, value in named.items() if value is not None}


def schema() -> str | None:
    """The schema that this thread's queries go to. None without django-tenants."""
    return getattr(_connection(), "schema_name", None)


def _connection() -> Any:
    return connections[getattr(settings, "TENANT_DB_ALIAS", "default")]


def is_dropped(name: str) -> bool:
    """Whether a tenant's schema has been deleted. Its runs outlive it, in the shared tables."""
    if schema() in (None, name):
        return False
    with _connection().cursor() as cursor:
        cursor.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", [name])
        return cursor.fetchone() is None


def labels_here() -> dict[str, str]:
    """The label for that schema, unless it is the public one."""
    name = schema()
    return {} if name is None or _is_public(name) else {SCHEMA_LABEL: name}


def why_not_entered(headers: Mapping[str, Any]) -> str | None:
    """Celery only logs it if a receiver fails to switch the schema, and then runs the task."""
    wanted = headers.get(SCHEMA_HEADER)
    if wanted is None or schema() in (None, wanted):
        return None
    return (
        f"The worker could not switch to the schema {wanted!r}. Check that this tenant exists, and "
        "that the worker's Celery app is tenant-schemas-celery's CeleryApp."
    )


@contextmanager
def kept() -> Iterator[None]:
    """Afterwards each connection is in the schema that it is in now.

    tenant-schemas-celery remembers the schema to go back to on the task object, which nested
    calls and other threads overwrite.
    """
    every: Sequence[Any] = connections.all()
    before = [(c, c.tenant, c.include_public_schema) for c in every if hasattr(c, "set_tenant")]
    try:
        yield
    finally:
        for connection, tenant, include_public in before:
            if connection.tenant is not tenant:
                connection.set_tenant(tenant, include_public)


@contextmanager
def in_schema(name: str) -> Iterator[None]:
    """As django-tenants' `schema_context`. It does nothing without that library, or a name."""
    with kept():
        if name and schema() not in (None, name):
            _connection().set_schema(name)
        yield


def chosen_here() -> dict[str, tuple[Any, bool]]:
    return chosen_on(connections.all(initialized_only=True))


def chosen_on(every: Sequence[Any]) -> dict[str, tuple[Any, bool]]:
    """The tenant of each connection that is not in the public schema, for `entered`."""
    return {
        one.alias: (one.tenant, one.include_public_schema)
        for one in every
        if hasattr(one, "set_tenant") and not _is_public(one.schema_name)
    }


@contextmanager
def entered(chosen: Mapping[str, tuple[Any, bool]]) -> Iterator[None]:
    """In here this thread's connections have the tenants that were chosen on other ones."""
    with kept():
        for alias, tenant in chosen.items():
            connection: Any = connections[alias]
            connection.set_tenant(*tenant)
        yield


def _is_public(name: str) -> bool:
    return bool(name == getattr(settings, "PUBLIC_SCHEMA_NAME", "public"))
