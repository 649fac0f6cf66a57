"""Runs the whole suite. What needs only CPU runs in the time that the other tests spend waiting on servers."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from . import E2E, ROOT, build, conformance
from .ceph import Ceph
from .garage import Garage
from .process import Command, running, scratch
from .stores import MinIO, SeaweedFS

# The tests mostly wait on servers, so more workers than cores pay off. Each worker has a cluster and stores of its own.
WORKERS = 4
SIMULATION = "sim::"
# The lines in which libtest, pytest and cargo say how they ended.
CLOSING = r"^(?:test result: .*|=+ .* in [\d.]+s.* =+|error: could not compile .*)$"

# An exit status, and all that was printed.
Outcome = tuple[int, str]


@contextlib.contextmanager
def real_stores() -> Iterator[dict[str, str]]:
    with MinIO() as minio, SeaweedFS() as seaweedfs, Ceph() as ceph, Garage() as garage:
        yield conformance.settings(minio, seaweedfs, ceph, garage)


def _shown(command: Command, env: Mapping[str, str], cwd: Path) -> Outcome:
    """Shows a command's output as it comes."""
    output = bytearray()
    with running(command, env, cwd=cwd, stdout=subprocess.PIPE) as child:
        assert child.stdout
        while chunk := os.read(child.stdout.fileno(), 65536):
            output += chunk
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        return child.wait(), output.decode(errors="replace")


@contextlib.contextmanager
def _in_spare_time(command: Command) -> Iterator[Callable[[], Outcome]]:
    """Starts a command at the lowest priority. What it gives waits for the end, and then shows the output."""
    log = scratch("spare") / "log"
    nicely = ["nice", "-n", "19", *command]
    with log.open("wb") as out, running(nicely, cwd=ROOT, stdout=out, stderr=subprocess.STDOUT) as child:
        # Linux may share the cores out by session, and `nice` then counts only within one.
        with contextlib.suppress(OSError):
            Path(f"/proc/{child.pid}/autogroup").write_text("19")

        def finish() -> Outcome:
            status, output = child.wait(), log.read_text(errors="replace")
            print(output, flush=True)
            return status, output

        yield finish


def run_all(**beside: Command) -> int:
    """The commands of `beside` run during the end-to-end tests. They may lock Cargo's target folder."""
    env = {"SLUICE_BIN": str(build.binary()), "SLUICE_TEST_BIN": str(build.test_binary())}
    with contextlib.ExitStack() as stack:
        spare = {"simulation": stack.enter_context(_in_spare_time([env["SLUICE_TEST_BIN"], SIMULATION]))}
        with real_stores() as stores:
            outcomes = {"Rust": _shown(["cargo", "test", "--locked", "--", "--skip", SIMULATION], stores, ROOT)}
        spare |= {name: stack.enter_context(_in_spare_time(command)) for name, command in beside.items()}
        # Tests are handed out one by one, in order, since the long ones come first.
        pytest = ["pytest", f"--numprocesses={WORKERS}", "--dist=load", "--maxschedchunk=1", "--durations=10"]
        outcomes["pytest"] = _shown(pytest, env, E2E)
        outcomes |= {name: finish() for name, finish in spare.items()}
    for name, (status, output) in outcomes.items():
        print(f"{name} {'FAILED' if status else 'passed'}", *re.findall(CLOSING, output, re.MULTILINE), sep=": ")
    return int(any(status for status, _ in outcomes.values()))
