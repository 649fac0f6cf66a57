"""`thinning` on real stores, with restic's `forget` as the judge of what it keeps."""

import json
import random
from datetime import UTC, datetime, timedelta

import pytest
from test_cli_plan import manifest, plan, tally
from test_standalone_expire import expire

from harness.bucket import in_parallel
from harness.executor import ExecutorNamespace
from harness.namespace import rule
from harness.process import run

MOST = {"last": 3, "hourly": 5, "daily": 9, "weekly": 6, "monthly": 6, "yearly": 4}
# Ends of years whose ISO weeks straddle them, and the days on which the zones below change their clocks.
EDGES = ["2021-01-01", "2023-01-01", "2024-12-31", "2024-03-10", "2024-11-03", "2024-04-07", "2024-10-06"]


def random_times(dice, count):
    """In clusters, so that many share an hour, a day or a week."""
    edges = [datetime.fromisoformat(edge) for edge in dice.sample(EDGES, 2 + count // 15)]
    spreads = [2 * 3600, 86400, 9 * 86400, 60 * 86400]
    return {
        dice.choice(edges) + timedelta(seconds=int(dice.uniform(-1, 1) * dice.choice(spreads))) for _ in range(count)
    }


def write_at(bucket, key, time, body="v1"):
    with bucket.backdated(time.astimezone(UTC)):
        bucket.put(key, body)


@pytest.mark.parametrize(
    ("seed", "zone", "backups", "rules"),
    [
        (1, "America/New_York", 10, 3),
        pytest.param(2, "UTC", 50, 12, marks=pytest.mark.slow),
        pytest.param(3, "America/New_York", 50, 12, marks=pytest.mark.slow),
        pytest.param(4, "Australia/Lord_Howe", 50, 12, marks=pytest.mark.slow),
    ],
)
def test_it_keeps_what_restic_keeps(standalone, minio, tmp_path, seed, zone, backups, rules):
    dice, bucket = random.Random(seed), minio.bucket(versioned=True)
    env = {"TZ": zone, "RESTIC_PASSWORD": "test", "RESTIC_REPOSITORY": str(tmp_path / "repository")}

    def restic(*args):
        return run("restic", "--no-cache", *args, env=env).stdout

    restic("init")
    in_parallel(
        lambda time: run("restic", "--no-cache", "backup", "--stdin", "--time", str(time), env=env, stdin="x"),
        random_times(dice, backups),
    )
    times = {it["id"]: datetime.fromisoformat(it["time"]) for it in json.loads(restic("snapshots", "--json"))}
    assert all(bool(time.utcoffset()) == (zone != "UTC") for time in times.values()), "restic does not know the zone"

    specs, kept = [], set()
    for number in range(rules):
        counts = {name: dice.randint(1, MOST[name]) for name in dice.sample(list(MOST), dice.randint(1, 3))}
        flags = [f"--keep-{name}={count}" for name, count in counts.items()]
        [group] = json.loads(restic("forget", "--dry-run", "--no-lock", "--json", "--group-by=", *flags))
        kept |= {f"{number}/{it['id']}" for it in group["keep"]}
        thinning = {f"keep{name.title()}": count for name, count in counts.items()} | {"timeZone": zone}
        specs.append(rule(str(number), f"{number}/", thinning=thinning))
        for name, time in times.items():
            write_at(bucket, f"{number}/{name}", time)

    standalone.cli(*expire("-", minio), stdin=manifest(bucket, *specs))
    assert {key for key, shape in bucket.shapes().items() if shape == "v1"} == kept
    assert len(kept) < rules * len(times)


@pytest.mark.parametrize("executor", ["own", "separate"])
def test_objects_versions_and_folders_are_thinned_and_explained(ns, start_executor, cli, minio, executor):
    bucket, day = minio.bucket(versioned=True), datetime(2020, 5, 1, 12, tzinfo=UTC)
    for number in (1, 2, 3):
        time = day + timedelta(days=number)
        write_at(bucket, "versions/a", time, f"v{number}")
        for key in (f"objects/{number}", f"folders/{number}/a", f"folders/{number}/deep/b"):
            write_at(bucket, key, time)
    units = ("Objects", "Versions", "Folders")
    rules = [rule(unit, f"{unit.lower()}/", thinning={"keepDaily": 2, "unit": unit}) for unit in units]
    assert plan(cli.direct(minio), manifest(bucket, *rules))["due"] == tally(deleted=1, hidden=3)

    before = bucket.shapes()
    maker = ExecutorNamespace(ns, start_executor) if executor == "separate" else ns
    policy = ns.policy(maker.pool(minio), bucket, *rules)
    hidden = dict.fromkeys(["objects/1", "folders/1/a", "folders/1/deep/b"], "v1,M")
    bucket.wait_shapes(before | hidden | {"versions/a": "v2,v3"})
    [line] = cli.within(ns).json("explain", policy.name, "folders/2/a")["entries"]
    assert line["message"] == "stays: kept by thinning.keepDaily"
