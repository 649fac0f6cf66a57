"""Points the Rust tests of real stores at stores of the harness."""

import os

from . import ROOT
from .process import run
from .stores import SeaweedFS, Store


def settings(*stores: Store) -> dict[str, str]:
    """The variables that src/store/s3/real/mod.rs reads. They name no flavor, so the tests find it out."""
    env = {"SLUICE_TEST_ACCESS_KEY": Store.root.access_key, "SLUICE_TEST_SECRET_KEY": Store.root.secret_key}
    for store in stores:
        env[f"SLUICE_TEST_{store.flavor.upper()}"] = store.endpoint
        if isinstance(store, SeaweedFS):
            env["SLUICE_TEST_FILER"] = store.filer
        if store.ca_file:
            env["SSL_CERT_FILE"] = store.ca_file
    return env


def check(store: Store) -> None:
    """Runs the conformance suite. SLUICE_TEST_BIN names a built test binary, in place of cargo."""
    built = os.environ.get("SLUICE_TEST_BIN")
    tests = [built] if built else ["cargo", "test", "--locked", "--"]
    output = run(*tests, f"conformance::real::{store.flavor.lower()}::", env=settings(store), cwd=ROOT, timeout=1800)
    assert "... ok" in output.stdout, f"the suite has no tests of {store.flavor}"
