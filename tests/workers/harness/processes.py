"""Child processes, each in a process group of its own and with its output in a file."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.workers.harness.waiting import PATIENCE, eventually

ROOT = Path(__file__).parents[3]


class Member(NamedTuple):
    pid: int
    state: str
    command: str


class Process:
    def __init__(self, command, log_file, environment=None, fork_server=None):
        self.log_file, self.is_gone = log_file, False
        if fork_server:
            log_file.touch()
            self.leader = fork_server.start(command, log_file, environment)
            return
        with log_file.open("ab") as output:
            self.leader = subprocess.Popen(
                command,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def logs(self, text):
        eventually(lambda: text in self.log, f"{text!r} in {self.log_file.name}")

    def members(self):
        """The living processes of the group."""
        command = ["ps", "-A", "-ww", "-o", "pgid=,pid=,stat=,comm=,args="]
        listing = subprocess.check_output(command, text=True, errors="replace")
        return [
            Member(int(pid), state[0], " ".join(words))
            for group, pid, state, *words in map(str.split, listing.splitlines())
            if int(group) == self.leader.pid and state[0] != "Z"
        ]

    def exit_status(self):
        return self.leader.wait(PATIENCE)

    def kill(self):
        """The whole group at once, as when a machine loses power."""
        if not self.is_gone:  # Its id may be somebody else's by now.
            self._signal(signal.SIGKILL)
            self.leader.wait()
            eventually(lambda: not self.members(), "the killed processes to end")
            self.is_gone = True

    def freeze(self):
        self._signal(signal.SIGSTOP)
        eventually(lambda: all(one.state == "T" for one in self.members()), "the freeze")

    def thaw(self):
        self._signal(signal.SIGCONT)

    def _signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.leader.pid, number)


class Worker(Process):
    def ready(self):
        self.logs(" ready.")
        return self

    def sweepers(self):
        return [
            one.pid
            for one in self.members()
            if re.search("durable-sweeper|sweeper_process", one.command)
        ]

    def pool(self):
        others = {self.leader.pid, *self.sweepers()}
        return [one.pid for one in self.members() if one.pid not in others]

    def open_files(self):
        """The inodes that its main process has open. Linux only."""
        return self._inodes(r"^ino:\s*(\d+)", base=10)

    def watched_files(self):
        """Those that its event loop watches."""
        return self._inodes(r"^tfd:.* ino:(\w+)", base=16)

    def _inodes(self, pattern, base):
        found = set()
        for file in Path(f"/proc/{self.leader.pid}/fdinfo").iterdir():
            with suppress(FileNotFoundError):
                found |= {int(one, base) for one in re.findall(pattern, file.read_text(), re.M)}
        return found

    def shut_down(self):
        """Begin a warm shutdown."""
        self.leader.terminate()
        self.logs("Warm shutdown")
