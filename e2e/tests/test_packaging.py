"""`cargo install`, from a git URL and from a built package. Each compiles the crate again."""

import glob
import os
from pathlib import Path

import pytest

from harness import ROOT
from harness.bucket import Bucket
from harness.build import target_folder
from harness.cluster import SYSTEM_NAMESPACE
from harness.namespace import PAST, Namespace, rule
from harness.operator import Operator
from harness.process import remove_at_exit, run
from harness.standalone import Standalone, between
from harness.stores import unique

# Enough to build every dependency too.
BUILD_SECONDS = 3000
pytestmark = [pytest.mark.slow, pytest.mark.timeout(BUILD_SECONDS + 600)]


def install(root, *source):
    """Reuses the checkout's built dependencies, and nothing else of it."""
    # Cargo files every copy of a crate under one name unless their settings differ, and would mix them up.
    apart = ["--config=profile.dev.package.sluice.debug=false", "--config=profile.dev.package.sluice.incremental=false"]
    options = ["--debug", "--locked", "--color=never", f"--target-dir={target_folder()}", f"--root={root}", *apart]
    assert "Compiling sluice" in run("cargo", "install", *options, *source, cwd=root, timeout=BUILD_SECONDS).stderr
    return root / "bin/sluice"


def moves_with_no_cluster(binary, old, new):
    bucket = old.bucket(versioned=True)
    bucket.write("a", "v1,M,v2")
    Standalone(binary).cli("move", *between(old, new), "--bucket", bucket.name, "--stage=drain", "--settle-time=1s")
    assert (bucket.shapes(), Bucket(new, bucket.name).shapes()) == ({}, {"a": "v1,M,v2"})


def expires_and_drains(cluster, binary, chart, old, new):
    moves_with_no_cluster(binary, old, new)
    cluster.tool("helm", "install", "sluice", chart, "--namespace", SYSTEM_NAMESPACE, "--create-namespace")
    cluster.wait_for_crds()
    ns, bucket = Namespace(cluster, SYSTEM_NAMESPACE), old.bucket(versioned=True)
    bucket.fill(["kept", "tmp/a"], "v1,v2")
    with Operator(cluster, binary):
        source = ns.pool(old)
        ns.policy(source, bucket, rule(prefix="tmp/", expiration=PAST)).scan()
        ns.move(source, ns.pool(new), [bucket], stage="Drain").wait_phase("Complete")
    assert (bucket.shapes(), Bucket(new, bucket.name).shapes()) == ({}, {"kept": "v1,v2", "tmp/a": "v1,v2,M"})


def test_installed_from_a_git_url_it_expires_and_drains(empty_cluster, minio, minio2, tmp_path):
    repository, clone = tmp_path / unique("sluice"), tmp_path / "clone"
    cargo_home = os.environ.get("CARGO_HOME") or str(Path.home() / ".cargo")
    remove_at_exit(f"{glob.escape(cargo_home)}/git/*/{repository.name}-*")
    # A commit of the files as they are now, made outside the checkout's own repository.
    env = {"GIT_CONFIG_GLOBAL": os.devnull}
    run("git", "init", "--bare", repository, env=env)
    git = ("git", f"--git-dir={repository}", f"--work-tree={ROOT}", "-c", "user.name=e2e", "-c", "user.email=e2e@test")
    run(*git, "add", "--all", env=env, cwd=ROOT)
    run(*git, "commit", "--message=Snapshot", env=env, cwd=ROOT)
    run("git", "clone", repository, clone, env=env)
    binary = install(tmp_path, "--git", repository.as_uri())
    expires_and_drains(empty_cluster, binary, clone / "charts/sluice", minio, minio2)


def test_installed_from_a_package_it_expires_and_drains(empty_cluster, minio, minio2, tmp_path):
    run("cargo", "package", "--locked", "--allow-dirty", "--no-verify", f"--target-dir={tmp_path}", cwd=ROOT)
    (archive,) = tmp_path.glob("package/*.crate")
    # With the archive's fixed times, Cargo would take an earlier build for this one.
    run("tar", "--extract", "--touch", "--file", archive, cwd=tmp_path)
    unpacked = tmp_path / archive.stem
    binary = install(tmp_path, "--path", unpacked)
    expires_and_drains(empty_cluster, binary, unpacked / "charts/sluice", minio, minio2)
