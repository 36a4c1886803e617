from tests.commands.conftest import manage  # noqa: F401
from tests.retention.conftest import echo  # noqa: F401
