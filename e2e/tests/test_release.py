"""What the release workflow makes with a script of ours. `e2e/run lint actionlint` checks the workflow."""

import hashlib

import yaml

from harness import ROOT
from harness.process import run

KREW = ROOT / "config/release/krew.sh"


def test_the_krew_manifest_has_each_platform_that_the_workflow_builds(tmp_path):
    assert run(KREW, "https://example.com/sluice", "v1.2.3", tmp_path, check=False).returncode == 1
    workflow = yaml.safe_load((ROOT / ".github/workflows/release.yaml").read_text())
    platforms = sorted(build["platform"] for build in workflow["jobs"]["binary"]["strategy"]["matrix"]["include"])
    for platform in platforms:
        (tmp_path / f"sluice-{platform}.tar.gz").write_text(platform)
    spec = yaml.safe_load(run(KREW, "https://example.com/sluice", "v1.2.3", tmp_path).stdout)["spec"]
    assert spec["version"] == "v1.2.3"
    assert spec["platforms"] == [
        {
            "selector": {"matchLabels": dict(zip(("os", "arch"), platform.split("-"), strict=True))},
            "uri": f"https://example.com/sluice/releases/download/v1.2.3/sluice-{platform}.tar.gz",
            "sha256": hashlib.sha256(platform.encode()).hexdigest(),
            "bin": "sluice",
        }
        for platform in platforms
    ]
