"""The connections that a site's processes hold to PostgreSQL, as the server sees them."""

from django.db import connections

NAME = "test-site"
_THEIRS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = %s"


class Sessions:
    """Make it before the processes start. `options` are added to their database's OPTIONS."""

    def __init__(self, site, **options):
        self.alias = site.database
        site.connection["OPTIONS"] = {"application_name": NAME, **options}

    def ids(self):
        return self._select("pid")

    def terminate(self):
        """Returns once they have ended. Only connections to the test's own database can match."""
        assert True in self._select("pg_terminate_backend(pid, 60000)")

    def _select(self, column):
        with connections[self.alias].cursor() as cursor:
            cursor.execute(f"SELECT {column} {_THEIRS}", [NAME])
            return {value for (value,) in cursor.fetchall()}
