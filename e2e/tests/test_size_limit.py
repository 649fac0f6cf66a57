"""`sizeLimit` on real stores."""

from test_cli_plan import manifest, plan, tally
from test_standalone_expire import expire

from harness.executor import ExecutorNamespace
from harness.namespace import rule
from harness.process import wait_until

LIMIT = rule("cache", "cache/", sizeLimit={"maxSize": 7})


def write_and_preview(cli, store, bucket):
    """Five versions of two bytes. A store that lists whole seconds puts them in the same order, by their keys."""
    bucket.write("other", "v1")
    bucket.write("cache/a", "v1")
    bucket.write("cache/b", "v1,v2")
    bucket.write("cache/c", "v1,M")
    bucket.write("cache/d", "v1")

    def preview():
        report = plan(cli.direct(store), manifest(bucket, LIMIT))
        return report["due"] == tally(deleted=2) and report["actions"][0]

    row = wait_until(preview, "the store's clock to pass the last write")
    assert (row["sizeBytes"], row["maxSizeBytes"]) == (10, 7)
    return {"other": "v1", "cache/b": "v2", "cache/c": "v1,M", "cache/d": "v1"}


def test_the_oldest_versions_go_for_good_and_status_shows_the_size(ns, cli, store):
    bucket = store.bucket(versioned=True)
    left = write_and_preview(cli, store, bucket)
    policy = ns.policy(ns.pool(store), bucket, LIMIT, scanInterval="2s")
    bucket.wait_shapes(left)
    bucket.put("cache/e", "v10")
    bucket.wait_shapes({"other": "v1", "cache/c": "v1,M", "cache/d": "v1", "cache/e": "v10"})
    policy.wait(lambda status: status["actions"][0]["sizeBytes"] == 7, "the new size")
    assert policy.status["actions"][0]["maxSizeBytes"] == 7
    [line] = cli.within(ns).json("explain", policy.name, "cache/d")["entries"]
    assert line["reason"] == "WithinLimit"


def test_a_separate_executor_measures_for_itself(ns, start_executor, cli, minio):
    bucket = minio.bucket(versioned=True)
    left = write_and_preview(cli, minio, bucket)
    ns.policy(ExecutorNamespace(ns, start_executor).pool(minio), bucket, LIMIT, scanInterval="2s")
    bucket.wait_shapes(left)


def test_one_run_with_no_cluster_makes_it_fit(standalone, cli, minio):
    bucket = minio.bucket(versioned=True)
    left = write_and_preview(cli, minio, bucket)
    standalone.cli(*expire("-", minio), stdin=manifest(bucket, LIMIT))
    assert bucket.shapes() == left
    assert sorted(line["key"] for line in standalone.audit()) == ["cache/a", "cache/b"]
