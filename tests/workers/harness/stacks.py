"""The pairs of a database and a broker that a test runs on."""

import pytest

from tests.conftest import on, only_on_postgresql
from tests.support import services

USUAL = ("postgresql", "redis")
RABBITMQ = ("postgresql", "rabbitmq")
MARIADB = ("mariadb", "redis")
SERVERLESS = ("sqlite", "folder")

ON_THE_MODULE_SITE = [
    only_on_postgresql,
    services.needs("redis"),
    pytest.mark.usefixtures("database"),
]


def runs_on(*stacks):
    cases = []
    for name, broker in stacks:
        database = on(name)
        marks = [*database.marks, *([] if broker == "folder" else [services.needs(broker)])]
        cases.append(pytest.param(*database.values, broker, marks=marks, id=f"{name}-{broker}"))
    return pytest.mark.parametrize(("database", "broker"), cases, indirect=True)
