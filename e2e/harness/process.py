"""Child processes, ports and scratch folders that never outlive this process, and waiting on conditions."""

import atexit
import contextlib
import fcntl
import functools
import glob
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from . import CACHE, reaper

T = TypeVar("T")
Command = Sequence[str | Path]

# Generous, because a wait ends as soon as its condition holds and machines are often overloaded.
PATIENCE = float(os.environ.get("SLUICE_PATIENCE", 180))
# Below the kernel's ephemeral range, so that no outgoing connection takes the port of a server that is restarting.
PORTS = range(20_000, 30_000)
PORT_ATTEMPTS = 200


@functools.cache
def _reaper() -> subprocess.Popen[bytes]:
    child = subprocess.Popen(
        [sys.executable, "-I", "-S", reaper.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )
    atexit.register(child.communicate)
    return child


def _tell_reaper(line: str) -> None:
    pipe = _reaper().stdin
    assert pipe
    pipe.write(os.fsencode(line + "\n"))


def remove_at_exit(pattern: str) -> None:
    _tell_reaper(pattern)


@functools.cache
def _scratch_root() -> str:
    root = tempfile.mkdtemp(prefix="sluice-")
    remove_at_exit(glob.escape(root))
    return root


def scratch(name: str) -> Path:
    """A new folder that is removed at exit."""
    return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=_scratch_root()))


def free_port() -> int:
    """A loopback port that no other run of the harness takes until this process ends."""
    locks = CACHE / "ports"
    locks.mkdir(parents=True, exist_ok=True)
    for port in random.SystemRandom().sample(PORTS, PORT_ATTEMPTS):
        lock = os.open(locks / str(port), os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            return port
        except OSError:
            os.close(lock)
    raise RuntimeError(f"no free port in {PORTS}")


def spawn(command: Command, env: Mapping[str, str] | None = None, **options: Any) -> subprocess.Popen[Any]:
    """Starts a command in a process group of its own. `env` adds to the environment. Pair it with `reap`."""
    _reaper()
    options.setdefault("stdin", subprocess.DEVNULL)
    child = subprocess.Popen(command, env={**os.environ, **(env or {})}, start_new_session=True, **options)
    _tell_reaper(f"+{child.pid}")
    return child


def reap(child: subprocess.Popen[Any]) -> None:
    """Kills what is left of a child and its descendants."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    _tell_reaper(f"-{child.pid}")


@contextlib.contextmanager
def running(command: Command, env: Mapping[str, str] | None = None, **options: Any) -> Iterator[subprocess.Popen[Any]]:
    child = spawn(command, env, **options)
    try:
        yield child
    finally:
        reap(child)


def peak_memory(pid: int) -> int:
    """The most bytes that a running process has held resident. Linux only."""
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


class CommandFailed(Exception):
    pass


def run(
    *command: str | Path,
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    check: bool = True,
    timeout: float = 300,
    cwd: Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end and returns what it printed."""
    pipe = subprocess.PIPE
    with running(command, env, stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8", cwd=cwd) as child:
        out, err = child.communicate(stdin, timeout)
    if check and child.returncode:
        raise CommandFailed(f"{shlex.join(map(str, command))} exited with {child.returncode}:\n{out}{err}")
    return subprocess.CompletedProcess(command, child.returncode, out, err)


def wait_until(
    probe: Callable[[], T | None], what: str, timeout: float = PATIENCE, explain: Callable[[], object] | None = None
) -> T:
    """Returns the first true result of `probe`, or fails with what `explain` says."""
    __tracebackhide__ = True
    deadline, pause = time.monotonic() + timeout, 0.05
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:.0f} s for {what}\n{explain() if explain else ''}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.5)
    return result


def stays(probe: Callable[[], object], what: str, seconds: float = 3) -> None:
    """Checks that something does not happen. A slow machine can only make this pass, so pair it with a wait."""
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    while probe():
        if time.monotonic() > deadline:
            return
        time.sleep(0.25)
    raise AssertionError(f"no longer true: {what}")


class Server:
    """A long-running process that can be stopped and started again. Its output accumulates in its folder."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = scratch(name)
        self.stdout_path = self.log_path = self.folder / "log"
        self.command: Command = []
        self.env: dict[str, str] = {}
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def is_ready(self) -> bool:
        raise NotImplementedError

    def start(self) -> None:
        self.launch()
        self.wait_ready()

    def launch(self) -> None:
        assert not self.is_running, f"{self.name} is running already"
        self.kill()
        with self.stdout_path.open("ab") as out, self.log_path.open("ab") as err:
            self._child = spawn(self.command, self.env, stdout=out, stderr=err, cwd=self.folder)

    def wait_ready(self) -> None:
        child = self._child
        assert child, f"{self.name} is not running"

        def ready() -> bool:
            if child.poll() is not None:
                raise CommandFailed(f"{self.name} exited with {child.returncode}:\n{self.log_tail()}")
            return self.is_ready()

        wait_until(ready, f"{self.name} to start", 2 * PATIENCE, self.log_tail)

    @property
    def is_running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def pid(self) -> int:
        assert self._child, f"{self.name} is not running"
        return self._child.pid

    def stop(self) -> int:
        """Sends SIGTERM and returns the exit status."""
        assert self._child, f"{self.name} is not running"
        self._child.terminate()
        self._child.send_signal(signal.SIGCONT)
        return self.wait()

    def wait(self) -> int:
        """Returns the exit status once the process has ended."""
        assert self._child, f"{self.name} is not running"
        try:
            return self._child.wait(PATIENCE)
        finally:
            self.kill()

    def kill(self) -> None:
        if self._child:
            reap(self._child)
            self._child = None

    def close(self) -> None:
        """Ends the process for good, with whatever it depends on."""
        self.kill()

    def restart(self) -> None:
        self.stop()
        self.start()

    def pause(self) -> None:
        os.kill(self.pid, signal.SIGSTOP)

    def resume(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    def log(self) -> str:
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def log_tail(self, lines: int = 40) -> str:
        return "\n".join(self.log().splitlines()[-lines:])
