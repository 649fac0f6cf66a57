"""Installs the pinned tools and Python packages into the cache, then becomes the runner. Standard library only."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from . import CACHE, E2E
from .process import Command, running, scratch

CHANNEL = "conda-forge"
RATTLER = "py-rattler==0.30.0"
RATTLER_INSTALL = """
import asyncio, sys, rattler
async def main(channel, prefix, *specs):
    records = await rattler.solve([channel], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
asyncio.run(main(*sys.argv[1:]))
"""


def _call(command: Command) -> None:
    with running(command, stdout=sys.stderr, stderr=subprocess.STDOUT) as child:
        if child.wait():
            sys.exit(f"e2e/run: {Path(command[0]).name} failed, as it says above; run again to retry")


def _make_venv(folder: Path, *requirements: str | Path) -> None:
    _call([sys.executable, "-m", "venv", folder])
    _call([folder / "bin/python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *requirements])


def _install_packages(folder: Path, pins: Path) -> None:
    _make_venv(folder, "--requirement", pins)


def _install_tools(folder: Path, pins: Path) -> None:
    specs = [line for line in pins.read_text().splitlines() if line and not line.startswith("#")]
    if installer := shutil.which("micromamba") or shutil.which("conda"):
        options = ["--yes", "--quiet", "--override-channels", "--channel", CHANNEL]
        _call([installer, "create", *options, "--prefix", folder, *specs])
    else:
        venv = scratch("rattler")
        _make_venv(venv, RATTLER)
        _call([venv / "bin/python", "-c", RATTLER_INSTALL, CHANNEL, folder, *specs])


def ensure(pins: Path, install: Callable[[Path, Path], None], salt: str = "") -> Path:
    """The folder is named after the pins, so checkouts with different pins share the cache safely."""
    folder = CACHE / f"{pins.stem}-{hashlib.sha256(pins.read_bytes() + salt.encode()).hexdigest()[:12]}"
    done = folder / ".complete"
    CACHE.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            print(f"Installing e2e/{pins.name} into {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            install(folder, pins)
            done.touch()
    return folder


def main() -> None:
    tools = ensure(E2E / "tools.txt", _install_tools)
    venv = ensure(E2E / "requirements.txt", _install_packages, salt=sys.version + sys.base_prefix)
    os.environ["PATH"] = os.pathsep.join([str(venv / "bin"), str(tools / "bin"), os.environ["PATH"]])
    python = str(venv / "bin/python")
    os.execv(python, [python, "-P", "-m", "harness.cli", *sys.argv[1:]])


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
