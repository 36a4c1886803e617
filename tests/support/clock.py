"""One clock for the database and the provider, which moves only when it is told to."""

from datetime import UTC, datetime, timedelta
from unittest.mock import patch

from durable_agent import db
from durable_agent.store import clock

_EPOCH = datetime(2030, 1, 1, tzinfo=UTC)
_TICK = 0.00001
_LITERAL = {"sqlite": "'{}'", "postgresql": "TIMESTAMPTZ '{}+00'", "mysql": "TIMESTAMP '{}'"}


class Clock:
    """Stored times are never shifted, so those that a frozen worker remembers stay true."""

    def __init__(self):
        self.now = 0.0

    @property
    def moment(self):
        return _EPOCH + timedelta(seconds=self.now)

    def in_the_database(self):
        """While entered, this thread's statements read this clock in place of the server's."""
        return db.connection().execute_wrapper(self._execute)

    def in_the_workers(self):
        """They reckon the database's time from their monotonic clock, so that is this one too."""
        return patch.object(clock, "monotonic", lambda: self.now)

    def _execute(self, execute, sql, params, many, context):
        vendor = context["connection"].vendor
        if db._CLOCKS[vendor] in sql:
            self.now += _TICK
            moment = self.moment.replace(tzinfo=None)
            sql = sql.replace(db._CLOCKS[vendor], _LITERAL[vendor].format(moment))
        return execute(sql, params, many, context)
