"""Many children end at once, on several processes, and are joined once."""

import pytest
from celery import chord

from durable_agent.models import Run
from tests.workers.agent_tasks import add_square, collect
from tests.workers.harness.stacks import USUAL, runs_on
from tests.workers.harness.waiting import PATIENCE, eventually
from tests.workers.tasks import add_one

NUMBERS = range(200)


def check_the_join(site, result):
    site.worker("--concurrency=4", LEASE_SECONDS=60)

    assert result.get(timeout=PATIENCE, interval=0.05) == 1
    eventually(lambda: not Run.objects.exclude(due_at=None).exists(), "every report")
    assert site.provider.values("collect") == [[1 + number * number for number in NUMBERS]]
    assert Run.objects.count() == len(NUMBERS) + 1


@runs_on(USUAL)
@pytest.mark.parametrize("backend", ["django-db", "redis"])
@pytest.mark.slow
def test_the_body_of_a_leading_chord_runs_once_with_its_results_in_order(site, backend):
    site.configure(result_backend=site.broker.url if backend == "redis" else backend)

    check_the_join(site, chord([add_square.s(1, n) for n in NUMBERS], collect.s()).delay())


@runs_on(USUAL)
def test_so_does_that_of_a_chord_inside_a_chain(site):
    check_the_join(site, (add_one.s(0) | chord(map(add_square.s, NUMBERS), collect.s())).delay())
