"""A failover, as the clients of one test's database see it. No other database is touched."""

from contextlib import closing, contextmanager

from django.db import connections


def execute(alias, sql):
    with closing(connections.create_connection(alias)) as other, other.cursor() as cursor:
        if other.vendor == "postgresql":
            cursor.execute("SET default_transaction_read_only = off")
        cursor.execute(sql)


def end_sessions(alias, *, but=0):
    """On PostgreSQL. Returns once they have ended."""
    execute(
        alias,
        f"""SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
        WHERE datname = current_database() AND backend_type = 'client backend'
        AND pid NOT IN (pg_backend_pid(), {but})""",
    )


@contextmanager
def read_only(alias, *, but_for_us=False):
    """On PostgreSQL, every session ends. Those that begin in this block stay read-only for good.

    So do those of a real failover that reach the old primary, once it has become a standby.
    """
    ours, name = connections[alias], connections[alias].settings_dict["NAME"]
    if but_for_us:
        ours.ensure_connection()
    else:
        ours.close()
    execute(alias, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    try:
        end_sessions(alias, but=ours.connection.info.backend_pid if but_for_us else 0)
        yield
    finally:
        execute(alias, f"ALTER DATABASE {name} RESET default_transaction_read_only")
