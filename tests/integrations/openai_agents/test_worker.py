from durable_agent import approve, start
from tests.integrations.openai_agents import worker_tasks
from tests.integrations.openai_agents.desk import LOOK_UP, REFUND, calling
from tests.workers.conftest import broker, provider, provider_server, site
from tests.workers.harness.stacks import USUAL, runs_on
from tests.workers.harness.waiting import reaches

__all__ = ["broker", "provider", "provider_server", "site"]


@runs_on(USUAL)
def test_an_agent_goes_on_after_its_worker_is_killed(site, provider, server, reviewer):
    server.script = calling(("transfer_to_billing", {}), [REFUND, LOOK_UP])
    hold = provider.hold("look_up")
    worker = site.worker(f"--include={worker_tasks.__name__}")
    run = start(worker_tasks.converse.s("Hello"))

    hold.reached()  # The refund's review is open beside it.
    worker.kill()
    approve(pending := run.approvals.get(), user=reviewer, digest=pending.digest)
    site.worker(f"--include={worker_tasks.__name__}")

    assert reaches(run, "completed").result.endswith("Refunded. | $15")
    assert (len(server.requests), provider.counts()) == (3, {"refund": 1, "look_up": 2})
