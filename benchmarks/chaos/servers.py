"""Databases and brokers of a trial's own: each has a spare loopback port and a fresh folder."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, closing
from glob import glob
from pathlib import Path
from typing import Self

import psycopg
from kombu import Connection
from redis import Redis as RedisClient

from benchmarks.chaos.processes import HOST, Program, spare_port, wait_until
from project.demo.processes import Trouble

# Debian keeps these off the PATH. Its own `rabbitmq-server` there is for the system's node alone.
_FIRST = ["/usr/lib/rabbitmq/bin"]
_LAST = [*sorted(glob("/usr/lib/postgresql/*/bin"), reverse=True), "/usr/sbin"]


def find(program: str) -> str:
    """Empty if it is not installed."""
    return shutil.which(program, path=os.pathsep.join([*_FIRST, *os.get_exec_path(), *_LAST])) or ""


class Server:
    programs: tuple[str, ...]
    url: str
    is_pooled = False

    def __init__(self, folder: Path) -> None:
        self.name, self.port, self.logs = type(self).__name__.lower(), spare_port(), folder
        self.folder, self.exits = folder / self.name, ExitStack()
        self.folder.mkdir(mode=0o700)
        self.as_user: list[str] = []
        if os.geteuid() == 0:  # PostgreSQL and PgBouncer refuse to run as root.
            user = pwd.getpwnam("nobody")
            os.chown(self.folder, user.pw_uid, user.pw_gid)
            ids = f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}"
            self.as_user = ["setpriv", *ids, "--clear-groups"]

    def __enter__(self) -> Self:
        self.process = Program(self.name, self.logs, *self.as_user, *self.prepare())
        self.exits.callback(self.crash)
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.exits.close()

    def prepare(self) -> list[str]:
        """Fill the folder, and give the command that starts the server."""
        raise NotImplementedError

    def start(self) -> None:
        self.process.start()
        wait_until(self._is_up, f"{self.name} to start")

    def stop(self) -> None:
        self.process.end(signal.SIGTERM)

    def crash(self) -> None:
        self.process.end(signal.SIGKILL)

    def probe(self) -> None:
        socket.create_connection((HOST, self.port)).close()

    def set_read_only(self, is_read_only: bool) -> None:
        """For a database: what its clients see as a failover begins and ends."""
        raise NotImplementedError

    def run(self, *command: str) -> None:
        done = subprocess.run([*self.as_user, *command], cwd="/", capture_output=True, text=True)
        if done.returncode:
            raise Trouble(f"{command[0]} failed.\n{done.stdout}{done.stderr}")

    def _is_up(self) -> bool:
        self.process.check()
        try:
            self.probe()
        except Exception:
            return False
        return True


class PostgreSQL(Server):
    programs = ("initdb", "postgres")

    def prepare(self) -> list[str]:
        self.url = f"postgres://chaos@{HOST}:{self.port}/postgres"
        data = f"-D{self.folder}"
        self.run(find("initdb"), data, "-Uchaos", "-Atrust", "-EUTF8", "--no-locale", "--no-sync")
        return [find("postgres"), data, f"-h{HOST}", f"-p{self.port}", "-k", "", "--timezone=UTC"]

    def probe(self) -> None:
        psycopg.connect(self.url).close()

    def set_read_only(self, is_read_only: bool) -> None:
        """A connection that is opened meanwhile stays read-only, as it would on a standby."""
        with psycopg.connect(self.url, dbname="template1", autocommit=True) as admin:
            value = "on" if is_read_only else "off"
            admin.execute(f"ALTER DATABASE postgres SET default_transaction_read_only = {value}")
            if is_read_only or self.is_pooled:  # A pooler is told to reconnect after a failover.
                clients = "pg_stat_activity WHERE datname = 'postgres'"
                admin.execute(f"SELECT pg_terminate_backend(pid) FROM {clients}")

    def stop(self) -> None:
        self.process.end(signal.SIGINT)  # A fast shutdown.

    def crash(self) -> None:
        self.process.end(signal.SIGQUIT)  # An immediate one: the next start replays the log.


class PgBouncer(Server):
    programs = ("pgbouncer",)

    def __init__(self, folder: Path, database: Server) -> None:
        super().__init__(folder)
        self.database, database.is_pooled = database, True

    def prepare(self) -> list[str]:
        self.url = f"postgres://chaos@{HOST}:{self.port}/postgres"
        settings = self.folder / "pgbouncer.ini"
        # Fewer servers than clients, so that a client's transactions do land on different ones.
        settings.write_text(
            f"[databases]\npostgres = host={HOST} port={self.database.port} user=chaos\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 10\n"
            "server_round_robin = 1\nserver_login_retry = 1\nmax_client_conn = 500\n"
        )
        settings.chmod(0o644)
        return [find("pgbouncer"), str(settings)]


class MariaDB(Server):
    programs = ("mariadb-install-db", "mariadbd")

    def prepare(self) -> list[str]:
        self.url = f"mysql://chaos@{HOST}:{self.port}/chaos?charset=utf8mb4"
        data = "--no-defaults", f"--datadir={self.folder}", "--innodb-log-file-size=16M"
        self.run(find("mariadb-install-db"), *data, "--auth-root-authentication-method=normal")
        first = self.folder / "first.sql"
        first.write_text(  # The site does not connect as root, whom `read_only` would not bind.
            "CREATE DATABASE IF NOT EXISTS chaos CHARACTER SET utf8mb4;\n"
            f"CREATE USER IF NOT EXISTS chaos@localhost, chaos@'{HOST}';\n"
            f"GRANT ALL ON chaos.* TO chaos@localhost, chaos@'{HOST}';\n"
        )
        first.chmod(0o644)
        address = f"--bind-address={HOST}", f"--port={self.port}", "--socket=socket"
        return [find("mariadbd"), *data, *address, f"--init-file={first}"]

    def probe(self) -> None:
        with closing(socket.create_connection((HOST, self.port))) as connection:
            connection.recv(1)  # It listens well before it greets.

    def set_read_only(self, is_read_only: bool) -> None:
        connect = __import__("pymysql").connect
        with connect(host=HOST, port=self.port, user="root") as admin, admin.cursor() as cursor:
            cursor.execute(f"SET GLOBAL read_only = {int(is_read_only)}")


class Broker(Server):
    def wipe(self) -> bool:
        """Throw away what it holds, if that includes a message."""
        raise NotImplementedError


class Redis(Broker):
    programs = ("redis-server",)

    def prepare(self) -> list[str]:
        self.url = f"redis://{HOST}:{self.port}/0"
        address = "--bind", HOST, "--port", str(self.port)
        return [find("redis-server"), *address, "--dir", str(self.folder), "--save", ""]

    def wipe(self) -> bool:
        with RedisClient.from_url(self.url) as client:
            return bool(client.exists("celery", "unacked") and client.flushall())


class RabbitMQ(Broker):
    programs = ("epmd", "rabbitmq-server")

    def prepare(self) -> list[str]:
        self.url = f"amqp://guest:guest@{HOST}:{self.port}//"
        mapper = str(spare_port())  # Erlang's, so that this node meets no other.
        command = find("epmd"), "-address", HOST, "-port", mapper
        self.exits.enter_context(Program("epmd", self.logs, *command))
        files = ("CONF_ENV_FILE", "CONFIG_FILE", "ADVANCED_CONFIG_FILE", "ENABLED_PLUGINS_FILE")
        variables = {
            "HOME": self.folder,
            "ERL_EPMD_PORT": mapper,
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none",
            "RABBITMQ_NODENAME": "chaos@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": HOST,
            "RABBITMQ_NODE_PORT": self.port,
            "RABBITMQ_DIST_PORT": spare_port(),
            "RABBITMQ_LOGS": "-",
            **{
                f"RABBITMQ_{n}": self.folder / n.lower()
                for n in (*files, "MNESIA_BASE", "LOG_BASE")
            },
        }
        given = [f"{name}={value}" for name, value in variables.items()]
        return ["env", "-C", str(self.folder), *given, find("rabbitmq-server")]

    def wipe(self) -> bool:
        with Connection(self.url) as connection:
            return bool(connection.default_channel.queue_purge("celery"))
