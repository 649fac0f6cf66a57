"""How much of a large multipart object is sent twice when the operator is killed near its end."""

import contextlib
import random
from pathlib import Path

from ..bucket import Bucket
from ..cluster import Cluster
from ..namespace import Namespace
from ..operator import Operator
from ..proxy import Proxy
from ..stores import MinIO
from .contenders import poll
from .data import MIB

PARTS, PART_MIB = 128, 16
MOST = 0.1


def measure(binary: Path) -> bool:
    with Cluster() as cluster, MinIO() as old, MinIO() as new, contextlib.closing(Proxy(new)) as proxy:
        cluster.install()
        ns, bucket = Namespace(cluster), old.bucket(versioned=True)
        bucket.put_multipart("large", [random.Random(0).randbytes(PART_MIB * MIB)] * PARTS)
        with Operator(cluster, binary) as operator:
            move = ns.move(ns.pool(old), ns.pool(proxy), [bucket], stage="Copy")
            poll(lambda: len(proxy.seen("UploadPart")) >= 0.9 * PARTS)
            operator.kill()
            before = len(proxy.seen("UploadPart"))
            assert not proxy.seen("CompleteMultipartUpload"), "the kill came too late"
            operator.start()
            move.wait_phase("InSync")
        assert [entry.etag for entry in Bucket(new, bucket.name).history("large")] == [bucket.history("large")[0].etag]
    twice = len(proxy.seen("UploadPart")) - PARTS
    print(f"Killed after {before} of {PARTS} parts; {twice} were sent twice: {twice / PARTS:.1%} (at most {MOST:.0%})")
    return twice <= MOST * PARTS
