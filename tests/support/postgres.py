"""A PostgreSQL cluster of our own, on loopback, for tests, benchmarks and the chaos run.

with cluster() as postgres:
    postgres.url  # for MCP_STORE_URL
"""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support.ports import steady_port
from tests.support.wire import eventually

PASSWORD = "correct-horse-battery"


class NoPostgres(Exception):
    """The server's programs are not installed."""


def binaries():
    """The folder of `initdb` and `pg_ctl`. Debian keeps them off the path."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    installed = list(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not installed:
        raise NoPostgres("needs PostgreSQL: initdb is neither on the path nor in /usr/lib/postgresql")
    return max(installed, key=lambda path: float(path.parts[-3])).parent


class Cluster:
    def __init__(self, folder):
        self.bin = binaries()
        self.folder = folder
        self.data = folder / "data"
        self.port = steady_port()
        self.url = self._url("postgres")
        self._databases = itertools.count()
        self._frozen = []
        self._account = {}
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            # The server refuses to run as root.
            shutil.chown(folder, "nobody")
            self._account = {"user": "nobody", "extra_groups": []}

    def _url(self, database):
        return f"postgresql://ferrule:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def url_at(self, port):
        """The URL of something on another port that leads here."""
        return self.url.replace(f":{self.port}/", f":{port}/")

    @property
    def pid(self):
        return int((self.data / "postmaster.pid").read_text().split()[0])

    def _run(self, program, *args, script=None):
        done = subprocess.run(
            [self.bin / program, *args],
            cwd=self.folder,
            input=script or "",
            capture_output=True,
            encoding="utf-8",
            **self._account,
        )
        if done.returncode:
            log = self.folder / "log"
            raise RuntimeError(f"{program}: {done.stderr}\n{log.read_text()[-2000:] if log.exists() else ''}")
        return done.stdout

    def create(self):
        secret = self.folder / "password"
        secret.write_text(PASSWORD)
        secret.chmod(0o644)
        options = ["--username=ferrule", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]
        self._run("initdb", "-D", self.data, f"--pwfile={secret}", *options)
        with open(self.data / "postgresql.conf", "a") as conf:
            conf.write(f"port = {self.port}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\n")

    @property
    def running(self):
        return (self.data / "postmaster.pid").exists()

    def start(self):
        self._run("pg_ctl", "start", "--wait", "-D", self.data, "--log", self.folder / "log")

    def crash(self):
        """Stop with no checkpoint and no goodbye to clients. The next start replays the write-ahead log."""
        self.thaw()
        self._run("pg_ctl", "stop", "--wait", "-D", self.data, "--mode", "immediate")

    def freeze(self):
        """Keep every connection open and answer nothing, like a machine that has dropped off the network."""
        postmaster = psutil.Process(self.pid)
        postmaster.suspend()
        self._frozen = [postmaster, *postmaster.children()]
        for process in self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def thaw(self):
        while self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._frozen.pop().resume()

    def sql(self, script, url=None):
        """Run a script with psql, and return what it prints."""
        options = ["--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--set=ON_ERROR_STOP=1"]
        return self._run("psql", *options, url or self.url, script=script).strip()

    @contextlib.contextmanager
    def standby(self):
        """A second cluster that must have each commit before this one acknowledges it."""
        with _new_cluster() as other:
            other._run(
                "pg_basebackup", "-d", self.url, "-D", other.data, "-R", "--checkpoint=fast", "--no-sync"
            )
            with open(other.data / "postgresql.conf", "a") as conf:
                conf.write(f"port = {other.port}\n")
            other.start()
            self.sql(
                "ALTER SYSTEM SET synchronous_standby_names = '*'; ALTER SYSTEM SET wal_keep_size = '1GB'"
            )
            self.sql("SELECT pg_reload_conf()")
            eventually(lambda: self.sql("SELECT sync_state FROM pg_stat_replication") == "sync")
            yield other

    def promote(self):
        self._run("pg_ctl", "promote", "--wait", "-D", self.data)

    @contextlib.contextmanager
    def pooler(self, program):
        """The URL of a PgBouncer in transaction mode, with fewer server connections than a store opens."""
        port = steady_port()
        (self.folder / "users").write_text(f'"ferrule" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\n"
        )
        with subprocess.Popen(
            [program, "--quiet", "pgbouncer.ini"], cwd=self.folder, **self._account
        ) as process:
            try:
                eventually(lambda: process.poll() is not None or _listening(port))
                yield self.url_at(port)
            finally:
                process.kill()

    def database(self):
        """The URL of a new, empty database."""
        name = f"db{next(self._databases)}"
        self.sql(f"CREATE DATABASE {name}")
        return self._url(name)


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def _new_cluster():
    with tempfile.TemporaryDirectory(prefix="ferrule-postgres-") as folder:
        postgres = Cluster(Path(folder))
        try:
            yield postgres
        finally:
            if postgres.running:
                postgres.crash()


@contextlib.contextmanager
def cluster():
    """A running cluster with the server's default settings, so every commit waits for the disk."""
    with _new_cluster() as postgres:
        postgres.create()
        postgres.start()
        yield postgres


def require():
    """Skip the test if there is no PostgreSQL."""
    import pytest

    try:
        binaries()
    except NoPostgres as missing:
        pytest.skip(str(missing))


def cluster_or_skip():
    require()
    return cluster()
