"""What Plan says of keys and attributes that the target cannot hold exactly, and what a move then does with them."""

import pytest
from botocore.exceptions import ClientError

from harness.moving import accepting, carried, finding, findings
from harness.process import wait_until


def test_plan_says_that_seaweedfs_rewrites_keys_and_what_the_target_answers(route, seaweedfs, minio):
    source = seaweedfs.bucket()
    source.put("back\\slash")
    assert (source.get("back\\slash"), source.keys()) == (b"v1", ["back/slash"])
    r = route(source, minio, filer=True)
    move = r.reach("Plan")
    assert "as back/slash, and the target answers 404" in finding(move, "KeysRewritten")["message"]
    r.advance(move, "Cutover")
    assert (r.target.get("back\\slash"), r.target.get("back/slash")) == (None, b"v1")


def test_a_seaweedfs_source_with_no_filer_is_not_cut_over_until_that_is_accepted(route, seaweedfs, minio):
    source = seaweedfs.bucket()
    source.fill(["listed", "site/.uploads/photo.jpg"])
    r = route(source, minio)
    r.accepted.clear()
    move = r.reach("Copy")
    assert move.condition()["message"].startswith("Cutover is stopped by UnlistableKeys.")
    assert "spec.changeLog" in finding(move, "UnlistableKeys")["message"]
    move.patch(stage="Drain")
    move.wait_condition("Stalled", reason="FindingsNotAccepted")
    assert source.get("listed") == b"v1"
    move.patch(acceptFindings=accepting("UnlistableKeys"))
    move.wait_phase("Complete")


def test_keys_that_minio_would_not_list_stay_on_the_source_until_that_is_accepted(route, seaweedfs, minio):
    source = seaweedfs.bucket(versioned=True)
    source.fill(["data", "data/part-1", "data/part-2", "other"])
    r = route(source, minio)
    move = r.reach("Plan")
    assert "Cutover is stopped by UnlistableOnTarget" in move.condition()["message"]
    assert '2 versions (4 B), such as "data/part-1", "data/part-2"' in finding(move, "UnlistableOnTarget")["message"]
    move.patch(stage="Drain")
    move.wait_phase("Blocked")
    assert "UnlistableOnTarget" in move.wait_blocker().status["message"]
    assert sorted(source.keys()) == ["data", "data/part-1", "data/part-2", "other"]
    move.patch(acceptFindings=accepting("UnlistableKeys UnlistableOnTarget"))
    move.wait_phase("Complete")
    assert (source.keys(), r.target.get("data/part-1")) == ([], b"v1")


def test_a_deleted_key_whose_copy_the_target_hides_stops_cutover(route, minio, minio2):
    source = minio.bucket()
    source.put("data/part-1")
    r = route(source, minio2)
    move = r.reach("Copy", catchUpInterval="1s")
    source.delete("data/part-1")
    source.put("data")
    wait_until(lambda: r.target.get("data"), "the copy that hides the other")
    move.patch(stage="Cutover")
    message = move.wait_blocker(reason="Rejected").status["message"]
    assert message.startswith("UnlistableOnTarget") and '"data"' in message
    r.target.delete("data/part-1")
    move.wait_phase("CutOver")


def test_a_minio_source_that_cannot_be_asked_for_hidden_keys_is_not_cut_over(route, minio, seaweedfs):
    source = minio.bucket()
    source.put("a.txt/b")
    source.put("a.txt")
    r = route(source, seaweedfs)
    r.old = r.ns.pool(minio, user=minio.user_denied(source, "elsewhere/", "s3:GetObject", inspects=False))
    move = r.reach("Plan")
    assert "Cutover is stopped by UnlistableKeys" in move.condition()["message"]
    assert "admin:InspectData" in finding(move, "UnlistableKeys")["message"]
    move.patch(stage="Cutover")
    move.wait_condition("Stalled", reason="FindingsNotAccepted")


def test_plan_names_a_deleted_key_that_hides_others_on_minio(route, minio, minio2):
    source = minio.bucket(versioned=True)
    source.fill(["data", "gone"], "v1,M")
    source.put("data/part-1")
    move = route(source, minio2).reach("Plan")
    assert "Cutover is stopped by UnlistableKeys" in move.condition()["message"]
    assert '1, such as "data".' in finding(move, "UnlistableKeys")["message"]


def test_plans_summary_names_what_stops_any_bucket(ns, minio, minio2):
    plain, ruled = minio.bucket(), minio.bucket()
    native = {"ID": "old", "Status": "Enabled", "Filter": {"Prefix": "tmp/"}, "Expiration": {"Days": 30}}
    minio.s3.put_bucket_lifecycle_configuration(Bucket=ruled.name, LifecycleConfiguration={"Rules": [native]})
    move = ns.move(ns.pool(minio), ns.pool(minio2), [plain, ruled])
    message = move.wait_condition(reason="Planned")["message"]
    assert f"Copy is stopped by NativeLifecycle ({ruled.name})" in message
    assert "Nothing stops" not in message
    move.patch(acceptFindings=accepting("NativeLifecycle"))
    assert "Nothing stops the move" in move.wait_condition(reason="Planned")["message"]


def counts(move):
    return {affected["name"]: affected["versions"] for affected in move.status["plan"].get("affected", [])}


def test_plan_counts_checksums_storage_classes_and_acls(route, minio, seaweedfs):
    source = minio.bucket()
    source.put("plain")
    source.fill(["sum-1", "sum-2"], ChecksumAlgorithm="SHA256")
    source.put("reduced", StorageClass="REDUCED_REDUNDANCY")
    source.put("dir/", "", CacheControl="no-cache")
    move = route(source, seaweedfs).reach("Plan")
    assert counts(move) == {"ChecksumsNotCopied": 2, "StorageClassNotCopied": 1, "FolderMetadata": 1}
    assert finding(move, "ChecksumsNotCopied")["message"].startswith('2 versions (4 B), such as "sum-1", "sum-2".')

    source = seaweedfs.bucket()
    source.fill(["plain", "public"])
    source.put("cold", StorageClass="STANDARD_IA")
    seaweedfs.s3.put_object_acl(Bucket=source.name, Key="public", ACL="public-read")
    assert counts(route(source, minio).reach("Plan")) == {"ObjectAclsNotCopied": 1, "StorageClassNotCopied": 1}


def resume_each_kind(move, kinds):
    """Each kind has one blocker, with no key, and Resume copies with that difference."""
    wait_until(lambda: len(move.blockers()) >= len(kinds), "a blocker for each kind")
    move.wait_phase("Blocked")
    blockers = move.blockers()
    assert sorted(kind for one in blockers for kind in kinds if kind in one.status["message"]) == sorted(kinds)
    assert [one.spec.get("key") for one in blockers] == [None] * len(kinds)
    for blocker in blockers:
        blocker.resolve("Resume")
    move.wait_phase("Complete")


def test_what_seaweedfs_cannot_hold_is_counted_and_takes_one_answer_for_each_kind(route, minio, seaweedfs):
    source = minio.bucket(versioned=True)
    folders = [f"dir-{index}/" for index in range(3)]
    for folder in folders:
        source.put(folder, "", Metadata={"mode": "493"}, ContentType="application/x-directory")
    source.fill(["blank-1", "blank-2"], Metadata={"note": "", "owner": "ann"})
    r = route(source, seaweedfs)
    move = r.reach("Plan")
    assert counts(move) == {"FolderMetadata": 3, "EmptyMetadata": 2}
    assert "Cutover is stopped by FolderMetadata, EmptyMetadata" in move.condition()["message"]
    move.patch(stage="Drain")
    resume_each_kind(move, ["FolderMetadata", "EmptyMetadata"])
    assert (source.keys(), r.target.keys()) == ([], ["blank-1", "blank-2", *folders])
    assert carried(r.target, "blank-1")["Metadata"] == {"owner": "ann"}


def test_what_minio_cannot_hold_is_counted_and_the_stamp_is_never_the_cause(route, seaweedfs, minio):
    source = seaweedfs.bucket(versioned=True)
    source.fill(["tagged-1", "tagged-2"], tags={"list": "a,b", "team": "web"})
    source.put("large", Metadata={"long": "x" * 3000, "owner": "ann"})
    source.put("full", Metadata={"long": "x" * 2000})
    r = route(source, minio)
    move = r.reach("Plan")
    assert counts(move) == {"MetadataTooLarge": 1, "TagsNotSupported": 2}
    move.patch(stage="Drain")
    resume_each_kind(move, ["MetadataTooLarge", "TagsNotSupported"])
    assert r.target.tags("tagged-1") == {"team": "web"}
    assert [carried(r.target, key)["Metadata"] for key in ("large", "full")] == [{"owner": "ann"}, {"long": "x" * 2000}]


def test_plan_names_client_keys_and_keys_that_the_target_refuses(route, seaweedfs, minio):
    source = seaweedfs.bucket(versioned=True)
    source.put("secret", SSECustomerAlgorithm="AES256", SSECustomerKey="k" * 32)
    source.put("name__XLDIR__")
    move = route(source, minio).reach("Plan")
    assert counts(move) == {"KeysNotSupported": 1, "CustomerKeyEncryption": 1}
    assert "Cutover is stopped by KeysNotSupported, CustomerKeyEncryption" in move.condition()["message"]


@pytest.mark.parametrize("to", ["minio2", "seaweedfs"])
def test_a_target_with_no_kms_is_named_by_plan_and_gets_one_blocker(request, route, kms_minio, to):
    source = kms_minio.bucket(versioned=True)
    source.fill(["a", "b", "c"], ServerSideEncryption="aws:kms", SSEKMSKeyId="test")
    r = route(source, request.getfixturevalue(to))
    move = r.reach("Plan", retryBudget={"attempts": 1})
    assert counts(move) == {"EncryptionNotSupported": 3}
    assert "EncryptionNotSupported" in move.condition()["message"]
    move.patch(stage="Copy")
    move.wait_phase("Blocked")
    [blocker] = move.blockers()
    assert "EncryptionNotSupported" in blocker.status["message"]
    assert r.target.keys() == []


def test_a_full_target_gets_one_blocker_that_does_not_blame_encryption(route, kms_minio):
    source = kms_minio.bucket(versioned=True)
    for key in "abc":
        source.put(key, "x" * 2048, ServerSideEncryption="AES256")
    r = route(source, kms_minio)
    kms_minio.bucket(r.target.name, versioned=True)
    kms_minio.mc("quota", "set", f"store/{r.target.name}", "--size", "1KiB")
    with pytest.raises(ClientError, match="Quota"):
        r.target.put("probe", "x" * 2048)
    move = r.move("Copy")
    move.wait_phase("Blocked")
    [blocker] = move.blockers()
    assert "quota" in blocker.status["message"].lower()
    assert "encrypt" not in blocker.status["message"].lower()
    assert "EncryptionNotSupported" not in findings(move.status)
    kms_minio.mc("quota", "clear", f"store/{r.target.name}")
    blocker.resolve("Retry")
    move.wait_phase("InSync")
    assert r.target.keys() == ["a", "b", "c"]
