"""Builds the `sluice` binary, and keeps the user's own clusters and accounts out of reach."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import ROOT
from .process import run, running, scratch


@functools.cache
def binary(release: bool = False) -> Path:
    """A private copy of the binary, so that a later build cannot change it under a run. SLUICE_BIN overrides it."""
    # There are no examples. Asking for them resolves features as `cargo test` does, so dependencies are built once.
    built = os.environ.get("SLUICE_BIN") or _build("build", "--bins", "--examples", *["--release"] * release)
    return Path(shutil.copy(built, scratch("bin") / "sluice"))


def test_binary() -> Path:
    """The Rust tests, to run without Cargo's lock on the target folder."""
    return Path(_build("test", "--lib", "--no-run"))


def _build(*args: str) -> str:
    if not shutil.which("cargo"):
        sys.exit("e2e/run: cargo is not on PATH; install Rust, or set SLUICE_BIN to a built binary")
    command = ["cargo", *args, "--locked", "--message-format=json-render-diagnostics"]
    with running(command, cwd=ROOT, stdout=subprocess.PIPE) as cargo:
        messages = [json.loads(line) for line in cargo.communicate()[0].splitlines()]
    if cargo.returncode:
        sys.exit("e2e/run: the build failed")
    return next(str(m["executable"]) for m in messages if m.get("executable") and m["target"]["name"] == "sluice")


def target_folder() -> str:
    """Where Cargo keeps this checkout's builds."""
    metadata = run("cargo", "metadata", "--no-deps", "--format-version=1", cwd=ROOT).stdout
    return str(json.loads(metadata)["target_directory"])


def isolate() -> None:
    """Changes this process's environment so that no tool finds the user's credentials or calls home."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "MINIO_", "MC_", "WEED_", "ETCD_", "HELM_", "KUBE", "RCLONE_")):
            del os.environ[name]
    home = scratch("home")
    direct = ",".join(filter(None, ["127.0.0.1,localhost", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        HELM_CACHE_HOME=str(home / "helm"),
        HELM_CONFIG_HOME=str(home / "helm"),
        HELM_DATA_HOME=str(home / "helm"),
        KUBECACHEDIR=str(home / "kube"),
        KUBECONFIG=str(home / "no-kubeconfig"),
        KUBERC="off",
        MC_CONFIG_DIR=str(home / "mc"),
        MC_UPDATE="off",
        MINIO_UPDATE="off",
        TMPDIR=str(scratch("tmp")),
        NO_PROXY=direct,
        no_proxy=direct,
    )
