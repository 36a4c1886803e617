"""Two beats keep one schedule."""

import pytest

from durable_agent.models import Run
from tests.canvas.rows import RUNNING, works
from tests.workers.harness.stacks import USUAL, runs_on
from tests.workers.harness.waiting import eventually, reaches
from tests.workers.tasks import add_one


@works(RUNNING, "celery beat")
@runs_on(USUAL)
@pytest.mark.slow
def test_a_tick_that_two_beats_send_starts_one_run(site, provider):
    site.configure(beat_schedule={"count": {"task": add_one.name, "schedule": 1, "args": [1]}})
    site.worker()
    beats = [site.beat(), site.beat()]

    def sent():
        return [beat.log.count("Sending due task count") for beat in beats]

    eventually(lambda: min(sent()) >= 4, "four ticks of each beat")
    for beat in beats:
        beat.kill()

    runs = [reaches(run, "completed") for run in Run.objects.all()]
    assert max(sent()) - 1 <= len(runs) <= sum(sent()) - 3
    assert len({run.key.split(":")[2] for run in runs}) == len(runs)
    assert provider.counts() == {"add_one": len(runs)}
    assert not any("Error" in beat.log for beat in beats)
