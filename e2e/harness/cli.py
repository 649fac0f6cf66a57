"""The commands of `e2e/run`."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from . import CHART, E2E, ROOT, build, imports, reasons, store_table, suite
from .bench import bench, chart
from .ceph import Ceph
from .commands import Commands
from .demo import demo
from .garage import Garage
from .process import Command, run, running
from .stores import MinIO, SeaweedFS

USAGE = """\
usage: e2e/run COMMAND

  demo [--keep]  switch a running client, and drain a pool; --keep leaves the cluster up until Ctrl-C
  test           run the Rust tests, the simulation and the end-to-end tests
  test ARGS      run pytest alone, as in `test -k blocker` or `test e2e/tests/test_expiry.py`
  bench [NAMES]  run the benchmarks, or those named, on a release build
  cargo ARGS     run cargo with real stores up, as in `cargo test real::`
  lint           run the formatters' checks, the linters and the drift checks
  ci             `lint` and `test`, sooner done: clippy runs while the tests wait on servers
  generate       write crds/, config/default/operator.yaml, the tables of reasons and the benchmarks' chart;
                 `generate stores` starts the four stores, and writes the tables of what they can do
  exec COMMAND   run a command with the pinned tools on PATH, as in `exec ruff format e2e`
"""
CLIPPY = ["cargo", "clippy", "--locked", "--all-targets", "--", "-D", "warnings"]
MANIFEST = ROOT / "config/default/operator.yaml"


def _call(command: Command, env: Mapping[str, str] | None = None, cwd: Path = ROOT) -> int:
    with running(command, env, cwd=cwd, stdin=None) as child:
        return child.wait()


def test(args: list[str]) -> int:
    if not args:
        return suite.run_all()
    # pytest runs in e2e/, and paths are given from where the user stands.
    args = [os.path.abspath(arg) if "/" in arg and Path(arg.split("::")[0]).exists() else arg for arg in args]
    return _call(["pytest", *args], {"SLUICE_BIN": str(build.binary())}, E2E)


def cargo(args: list[str]) -> int:
    with suite.real_stores() as stores:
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


LINTS: dict[str, Callable[[], int]] = {
    "rustfmt": lambda: _call(["cargo", "fmt", "--check"]),
    "imports": lambda: imports.check(ROOT),
    "clippy": lambda: _call(CLIPPY),
    "ruff": lambda: _call(["ruff", "check"], cwd=E2E) | _call(["ruff", "format", "--check"], cwd=E2E),
    "mypy": lambda: _call(["mypy"], cwd=E2E),
    "shellcheck": lambda: _call(
        ["shellcheck", "e2e/run", ".ci/run", "config/image/rootfs.sh", "config/release/krew.sh"]
    ),
    "actionlint": lambda: _call(["actionlint", ".github/workflows/release.yaml"]),
    "helm": lambda: _call(["helm", "lint", "--strict", "--quiet", CHART]),
    "drift": _drift,
}


def lint(names: list[str]) -> int:
    if unknown := set(names) - set(LINTS):
        sys.exit(f"e2e/run: no check named {', '.join(sorted(unknown))}; there are {', '.join(LINTS)}")
    failed = []
    for name in names or LINTS:
        print(f"lint: {name}", flush=True)
        if LINTS[name]():
            failed.append(name)
    print(f"lint failed: {', '.join(failed)}" if failed else "lint passed")
    return 1 if failed else 0


def ci(_: list[str]) -> int:
    return lint([name for name in LINTS if name != "clippy"]) or suite.run_all(clippy=CLIPPY)


def main() -> int:
    commands: dict[str, Callable[[list[str]], int]] = {
        "demo": demo,
        "test": test,
        "bench": bench,
        "cargo": cargo,
        "lint": lint,
        "ci": ci,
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
