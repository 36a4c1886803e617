import pytest

from durable_agent.senders import send_email
from tests.admin.conftest import browse, root, site, visitor  # noqa: F401
from tests.commands.conftest import file, manage  # noqa: F401
from tests.retention.conftest import echo  # noqa: F401
from tests.support.world import started


@pytest.fixture
def mailing():
    """Starts a run whose mail then waits for review."""

    def start(to, cc=(), bcc=(), **options):
        email = {"to": to, "cc": list(cc), "bcc": list(bcc), "subject": "Hi", "body": "Hello."}
        return started(send_email.s(email), **options)

    return start
