"""What a bucket of several pages costs while its writers wait."""

import time

import pytest

from harness.bench.data import Data
from harness.moving import records


@pytest.mark.slow
def test_after_a_rehearsal_the_stop_lists_once_and_asks_only_for_the_changed_keys(route, minio, seaweedfs):
    source, data = minio.bucket(versioned=True), Data(2100, 16)
    data.fill(source)
    r = route(source, seaweedfs, proxied=True)
    report, location = r.report()
    move = r.reach("Copy", catchUpInterval="1h", report=location)
    status = move.wait(lambda status: "estimatedStop" in status)
    assert f"about {status['buckets'][0]['estimatedStop']}." in status["buckets"][0]["message"]

    written, hidden, destroyed, tagged = changed = [data.names[at] for at in (0, 30, 60, 99)]
    source.put(written, "v2")
    source.delete(hidden)
    source.delete(destroyed, source.history(destroyed)[0].version_id)
    source.set_tags(tagged, {"t": "1"})
    time.sleep(2)
    marks = [len(proxy.requests) for proxy in (r.source_proxy, r.target_proxy)]
    r.advance(move, "Cutover")

    asked = r.source_proxy.requests[marks[0] :] + r.target_proxy.requests[marks[1] :]
    assert {q.key for q in asked if q.key and q.bucket == source.name} == set(changed)
    first_pages = [q for q in asked if q.query.get("metadata") and not {"prefix", "key-marker"} & q.query.keys()]
    assert len(first_pages) == 1
    ours, theirs = (
        {key: [entry.etag for entry in entries] for key, entries in bucket.histories().items()}
        for bucket in (source, r.target)
    )
    assert (theirs, r.target.tags(tagged)) == (ours, {"t": "1"})
    assert sorted(line["key"] for line in records(report)) == sorted(key for key in ours for _ in ours[key])
    assert "estimatedStop" not in move.status
