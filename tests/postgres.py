"""A PostgreSQL server of the tests' own, on loopback."""

import contextlib
import glob
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.processes import reserved_address


def find_programs():
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else None


class Postgres(contextlib.ExitStack):
    def __enter__(self):
        self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="leaselet-postgres-"))
        # The server refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._folder, self._user)
        self._address = self.enter_context(reserved_address())
        self.url = f"postgresql://leaselet:hunter2@{self._address}/postgres"
        self._run("initdb", "--auth=trust", "--username=leaselet", "--no-sync")
        self.callback(self.stop)
        self.start()
        return self

    def start(self):
        host, port = self._address.split(":")
        # With fsync, a start after a crash syncs the whole folder, behind whatever other tests are writing.
        settings = f"-c listen_addresses={host} -c port={port} -c unix_socket_directories= -c fsync=off"
        try:
            self._run("pg_ctl", "start", "--wait", "--log", f"{self._folder}/log", "--options", settings)
        except subprocess.CalledProcessError as error:
            error.add_note(error.stderr.decode() + Path(self._folder, "log").read_text()[-2000:])
            raise

    def stop(self):
        with contextlib.suppress(subprocess.CalledProcessError):
            self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def _run(self, program, *args):
        command = [find_programs() / program, "--pgdata", f"{self._folder}/data", *args]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, capture_output=True)
