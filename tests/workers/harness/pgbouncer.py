"""A PgBouncer of the test's own, in transaction mode, in front of the test's database."""

import os
import shutil
import socket

from django.db import connections

from tests.workers.harness.processes import Process

HOST = "127.0.0.1"
PROGRAM = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
SERVER_SESSIONS = 2


def put_in_front(site):
    """The processes that start from now on connect through it. Returns its URL."""
    given = connections[site.database].settings_dict
    with socket.create_server((HOST, 0)) as spare:
        port = spare.getsockname()[1]
    keys = {"host": "HOST", "port": "PORT", "user": "USER", "password": "PASSWORD"}
    server = " ".join(f"{name}={given[key]}" for name, key in keys.items() if given[key])
    settings = site.directory / "pgbouncer.ini"
    settings.write_text(
        f"[databases]\n{given['NAME']} = {server}\n"
        f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {SERVER_SESSIONS}\n"
        "server_round_robin = 1\n"
    )
    as_user = ["--user=nobody"] if os.geteuid() == 0 else []  # It refuses to run as root.
    process = Process([PROGRAM, *as_user, str(settings)], site.directory / "pgbouncer.log")
    site.processes.append(process)
    process.logs("process up")
    site.connection.update(HOST=HOST, PORT=port)
    return f"postgres://{given['USER']}@{HOST}:{port}/{given['NAME']}"
