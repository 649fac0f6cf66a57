"""The commands of `e2e/run`."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from . import CHART, E2E, ROOT, build, conformance, imports, reasons, store_table
from .bench import bench, chart
from .ceph import Ceph
from .commands import Commands
from .demo import demo
from .garage import Garage
from .process import Command, run, running, scratch
from .stores import MinIO, SeaweedFS

USAGE = """\
usage: e2e/run COMMAND

  demo [--keep]  switch a running client, and drain a pool; --keep leaves the cluster up until Ctrl-C
  test           run the Rust tests, the simulation and the end-to-end tests
  test ARGS      run pytest alone, as in `test -k blocker` or `test e2e/tests/test_expiry.py`
  bench [NAMES]  run the benchmarks, or those named, on a release build
  cargo ARGS     run cargo with real stores up, as in `cargo test real::`
  lint           run the formatters' checks, the linters and the drift checks
  generate       write crds/, config/default/operator.yaml, the tables of reasons and the benchmarks' chart;
                 `generate stores` starts the four stores, and writes the tables of what they can do
  exec COMMAND   run a command with the pinned tools on PATH, as in `exec ruff format e2e`
"""
# The tests mostly wait on servers, so more workers than cores pay off. Each worker has a cluster and stores of its own.
WORKERS = 4
SIMULATION = "sim::"
RUST_RESULT = r"^test result: .*"
MANIFEST = ROOT / "config/default/operator.yaml"


def _call(command: Command, env: Mapping[str, str] | None = None, cwd: Path = ROOT) -> int:
    with running(command, env, cwd=cwd, stdin=None) as child:
        return child.wait()


def _call_and_pick(command: Command, closing: str, env: Mapping[str, str], cwd: Path) -> tuple[int, list[str]]:
    """Shows a command's output as it comes, and also returns the lines that match `closing`."""
    output = bytearray()
    with running(command, env, cwd=cwd, stdout=subprocess.PIPE) as child:
        assert child.stdout
        while chunk := os.read(child.stdout.fileno(), 65536):
            output += chunk
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        return child.wait(), re.findall(closing, output.decode(errors="replace"), re.MULTILINE)


@contextlib.contextmanager
def _real_stores() -> Iterator[dict[str, str]]:
    with MinIO() as minio, SeaweedFS() as seaweedfs, Ceph() as ceph, Garage() as garage:
        yield conformance.settings(minio, seaweedfs, ceph, garage)


def test(args: list[str]) -> int:
    env = {"SLUICE_BIN": str(build.binary())}
    if args:
        # pytest runs in e2e/, and paths are given from where the user stands.
        args = [os.path.abspath(arg) if "/" in arg and Path(arg.split("::")[0]).exists() else arg for arg in args]
        return _call(["pytest", *args], env, E2E)
    # The simulation has a clock of its own and needs only CPU, so it runs while the others wait on servers.
    log = scratch("simulation") / "log"
    simulate = ["nice", "cargo", "test", "--locked", SIMULATION]
    with log.open("wb") as out, running(simulate, cwd=ROOT, stdout=out, stderr=subprocess.STDOUT) as simulation:
        with _real_stores() as stores:
            others = ["cargo", "test", "--locked", "--", "--skip", SIMULATION]
            rust, rust_lines = _call_and_pick(others, RUST_RESULT, stores, ROOT)
        # Tests are handed out one by one, in order, since the long ones come first.
        pytest = ["pytest", f"--numprocesses={WORKERS}", "--dist=load", "--maxschedchunk=1", "--durations=10"]
        python, python_lines = _call_and_pick(pytest, r"^=+ .* in [\d.]+s.* =+$", env, E2E)
        simulated = simulation.wait()
    print(output := log.read_text(errors="replace"))
    results = {"simulation": re.findall(RUST_RESULT, output, re.MULTILINE), "Rust": rust_lines, "pytest": python_lines}
    for name, lines in results.items():
        print(*(f"{name}: {line}" for line in lines or ["did not finish"]), sep="\n")
    return 1 if simulated or rust or python else 0


def cargo(args: list[str]) -> int:
    with _real_stores() as stores:
        return _call(["cargo", *args], stores)


def _manifest() -> str:
    options = ["--namespace=sluice-system", "--set=crds.install=false"]
    rendered = run("helm", "template", "sluice", CHART, *options).stdout
    return "# Generated from charts/sluice by `e2e/run generate`. Do not edit.\n" + rendered


def generate(args: list[str]) -> int:
    if args == ["stores"]:
        with MinIO() as minio, SeaweedFS() as seaweedfs, Ceph() as ceph, Garage() as garage:
            store_table.PAGE.write_text(store_table.page(Commands(build.binary()), [minio, seaweedfs, ceph, garage]))
        return 0
    run(build.binary(), "crds", "--out", ROOT / "crds")
    MANIFEST.write_text(_manifest())
    chart.CHART.write_text(chart.draw())
    reasons.PAGE.write_text(reasons.page())
    return 0


def _drift() -> int:
    with tempfile.TemporaryDirectory() as folder:
        crds, manifest = Path(folder, "crds"), Path(folder, MANIFEST.name)
        crds.mkdir()
        run(build.binary(), "crds", "--out", crds)
        manifest.write_text(_manifest())
        status = _call(["diff", "-ru", "crds", crds]) | _call(["diff", "-u", MANIFEST, manifest])
    status |= chart.CHART.read_text() != chart.draw()
    status |= reasons.PAGE.read_text() != reasons.page()
    if status:
        print("Generated files are stale. Run: e2e/run generate")
    return status


def lint(names: list[str]) -> int:
    checks: dict[str, Callable[[], int]] = {
        "rustfmt": lambda: _call(["cargo", "fmt", "--check"]),
        "imports": lambda: imports.check(ROOT),
        "clippy": lambda: _call(["cargo", "clippy", "--locked", "--all-targets", "--", "-D", "warnings"]),
        "ruff": lambda: _call(["ruff", "check"], cwd=E2E) | _call(["ruff", "format", "--check"], cwd=E2E),
        "mypy": lambda: _call(["mypy"], cwd=E2E),
        "shellcheck": lambda: _call(
            ["shellcheck", "e2e/run", ".ci/run", "config/image/rootfs.sh", "config/release/krew.sh"]
        ),
        "actionlint": lambda: _call(["actionlint", ".github/workflows/release.yaml"]),
        "helm": lambda: _call(["helm", "lint", "--strict", "--quiet", CHART]),
        "drift": _drift,
    }
    if unknown := set(names) - set(checks):
        sys.exit(f"e2e/run: no check named {', '.join(sorted(unknown))}; there are {', '.join(checks)}")
    failed = []
    for name in names or checks:
        print(f"lint: {name}", flush=True)
        if checks[name]():
            failed.append(name)
    print(f"lint failed: {', '.join(failed)}" if failed else "lint passed")
    return 1 if failed else 0


def main() -> int:
    commands: dict[str, Callable[[list[str]], int]] = {
        "demo": demo,
        "test": test,
        "bench": bench,
        "cargo": cargo,
        "lint": lint,
        "generate": generate,
    }
    name, *args = sys.argv[1:] or [""]
    if name == "exec" and args:
        try:
            os.execvp(args[0], args)
        except OSError as error:
            sys.exit(f"e2e/run: {args[0]}: {error.strerror}")
    if name in ("-h", "--help", "help"):
        print(USAGE, end="")
        return 0
    if name not in commands:
        print(USAGE, end="", file=sys.stderr)
        return 2
    build.isolate()
    # A shell starts its background jobs with SIGINT ignored.
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.default_int_handler)
    try:
        return commands[name](args)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
