"""SeaweedFS from 4.19, whose version listing enters each directory at the name in the key marker.

A proxy takes out of 4.18's answers what such a walk never reaches.
"""

import re

import pytest

from harness.bucket import Bucket
from harness.moving import accepting
from harness.namespace import PAST, rule
from harness.proxy import Reply

ROW = re.compile(r"<(Version|DeleteMarker|CommonPrefixes)>.*?<(?:Key|Prefix)>(.*?)</.*?</\1>", re.DOTALL)
AWKWARD = ["logs.txt", "logs-old/a", "logs/a-b", "logs/a/b", "logs/a.b/c", "logs0"]


def is_passed(key, marker):
    folders = key.split("/")[:-1]
    fork = next(((name, start) for name, start in zip(folders, marker.split("/"), strict=False) if name != start), None)
    return fork is not None and fork[0] < fork[1]


def as_newer(request, forward):
    reply, marker = forward(), request.query.get("key-marker", "")
    body = ROW.sub(lambda row: "" if is_passed(row[2], marker) else row[0], reply.body.decode())
    return Reply(reply.status, [pair for pair in reply.headers if pair[0].lower() != "content-length"], body.encode())


def test_a_rule_for_a_folder_expires_what_is_in_it(ns, seaweedfs, start_proxy):
    bucket, proxy = seaweedfs.bucket(versioned=True), start_proxy(seaweedfs)
    proxy.on("ListObjectVersions").handle(as_newer)
    bucket.fill(AWKWARD)
    ns.policy(ns.pool(proxy), bucket, rule(prefix="logs/", expiration=PAST))
    bucket.wait_shapes({key: "v1,M" if key.startswith("logs/") else "v1" for key in AWKWARD}, timeout=30)


@pytest.mark.slow
def test_a_move_misses_no_folder_behind_a_page_of_its_siblings(ns, seaweedfs, minio, start_proxy):
    source, proxy = seaweedfs.bucket(versioned=True), start_proxy(seaweedfs)
    proxy.on("ListObjectVersions").handle(as_newer)
    keys = [*AWKWARD, *(f"logs/{number}" for number in range(50))]
    keys += [f"logs-2024/{number % 7}/{number:04}.gz" for number in range(1150 - len(keys))]
    source.fill(keys)
    accepted = accepting("UnlistableKeys")
    move = ns.move(ns.pool(proxy), ns.pool(minio), [source], stage="Cutover", acceptFindings=accepted)
    move.wait_phase("CutOver", timeout=500)
    assert Bucket(minio, source.name).keys() == sorted(keys)
