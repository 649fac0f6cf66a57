"""The simulation's checkers can fail: each patch in e2e/mutations breaks the product, and a seed must show it."""

import fcntl
import os
import re
import shutil

import pytest

from harness import CACHE, E2E, ROOT
from harness.build import target_folder
from harness.process import run

PATCHES = sorted((E2E / "mutations").glob("*.patch"))
# Always the same folder, so that every run reuses one set of build products.
COPY = CACHE / "mutated"
# Cargo files every copy of a crate under one name unless their settings differ, and would mix them up.
APART = ["--config=profile.dev.package.sluice.debug=false", "--config=profile.dev.package.sluice.codegen-units=255"]
# Enough to build every dependency too.
SECONDS = 3000

each_patch = pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.stem)


def header(patch):
    """The promise that the patch breaks, and the seeds to run if the default ones do not show it."""
    found = re.match(r"Caught as: (\w+)\n(?:Seeds: (\d+\.\.\d+)\n)?", patch.read_text())
    assert found, f"{patch.name} must begin with a line such as `Caught as: OnlyWhatIsDue`"
    return found.groups()


@pytest.fixture
def copy():
    with COPY.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(COPY, ignore_errors=True)
        for name in run("git", "ls-files", "-z", cwd=ROOT).stdout.split("\0")[:-1]:
            if os.path.lexists(ROOT / name):
                (COPY / name).parent.mkdir(parents=True, exist_ok=True)
                # The copy gets a new time, or Cargo would take the last patch's build for this one.
                shutil.copy(ROOT / name, COPY / name, follow_symlinks=False)
        # Inside another repository, `git apply` would skip every path and succeed.
        run("git", "init", "--quiet", cwd=COPY)
        yield COPY
        shutil.rmtree(COPY)


def test_there_are_patches():
    assert PATCHES


@each_patch
def test_the_patch_still_applies_and_names_a_promise(patch):
    run("git", "apply", "--check", patch, cwd=ROOT)
    promise, _ = header(patch)
    assert any(f"Promise::{promise}" in file.read_text() for file in ROOT.glob("src/sim/**/*.rs"))


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 600)
@each_patch
def test_the_simulation_catches_the_patch(patch, copy):
    promise, seeds = header(patch)
    run("git", "apply", patch, cwd=copy)
    env = {"SLUICE_SIM_FAILURES": "1"} | ({"SLUICE_SIM_SEEDS": seeds} if seeds else {})
    command = ["cargo", "test", "--locked", f"--target-dir={target_folder()}", *APART, "every_seed"]
    done = run(*command, env=env, cwd=copy, check=False, timeout=SECONDS)
    # The lowest seed that fails in each simulation, which is the same however the threads share the seeds out.
    caught_as = re.findall(r"failed\. Seed \d+: (\w+):", done.stdout)
    assert (done.returncode != 0, promise in caught_as) == (True, True), done.stderr[-4000:] + done.stdout[-4000:]
