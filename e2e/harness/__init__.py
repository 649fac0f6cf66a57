"""Runs Sluice against a real API server and real stores on loopback. docs/design/testing.md is the manual."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
E2E = ROOT / "e2e"
CHART = ROOT / "charts" / "sluice"
CACHE = Path(
    os.environ.get("SLUICE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sluice-e2e"
).absolute()
