from uuid import uuid4

import pytest

from durable_agent.sweeper import workers
from tests.commands.conftest import in_doubt, manage

__all__ = ["in_doubt", "manage"]

SECRET = "a secret of sixteen characters"
BEARER = {"Authorization": f"Bearer {SECRET}"}


@pytest.fixture(autouse=True)
def _site(settings, configure):
    settings.ROOT_URLCONF = "tests.monitoring.urls"
    configure(METRICS_SECRET=SECRET)


def a_worker(*queues, is_sweeping=True, **signs):
    workers.report(uuid4(), "celery@host", queues, is_sweeping=is_sweeping, **signs)
