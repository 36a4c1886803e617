from tests.integrations.conftest import server  # noqa: F401
from tests.workflows.conftest import double_step, workflow  # noqa: F401
