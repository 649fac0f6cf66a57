"""`sluice import`, from real stores and tools to a real API server."""

import json
import re

import pytest
import yaml

TARGET = ("--pool", "old", "--bucket", "logs")
CONFIGURATION = {
    "Rules": [
        {
            "ID": "debug",
            "Status": "Enabled",
            "Filter": {"And": {"Prefix": "a&b/", "Tags": [{"Key": "tier", "Value": "debug"}]}},
            "Expiration": {"Days": 30},
            "NoncurrentVersionExpiration": {"NoncurrentDays": 7, "NewerNoncurrentVersions": 3},
        },
        {
            "ID": "old",
            "Status": "Disabled",
            "Filter": {"Prefix": "old/"},
            "Expiration": {"Date": "2099-01-01T00:00:00Z"},
        },
    ]
}
RULES = [
    {
        "id": "debug",
        "status": "Enabled",
        "filter": {"prefix": "a&b/", "tags": {"tier": "debug"}},
        "expiration": {"days": 30},
        "noncurrentVersionExpiration": {"noncurrentDays": 7, "newerNoncurrentVersions": 3},
    },
    {"id": "old", "status": "Disabled", "filter": {"prefix": "old/"}, "expiration": {"date": "2099-01-01"}},
]


def configured(store):
    bucket = store.bucket(versioned=True)
    store.s3.put_bucket_lifecycle_configuration(Bucket=bucket.name, LifecycleConfiguration=CONFIGURATION)
    return bucket


def test_reads_a_live_bucket_through_its_pool(cli, bare_ns, store):
    bucket, pool = configured(store), bare_ns.pool(store)
    done = cli.within(bare_ns)("import", "--live", "--pool", pool.name, "--bucket", bucket.name)
    assert "goes on enforcing" in done.stderr
    bare_ns.kubectl("apply", "-f", "-", stdin=done.stdout)
    [policy] = bare_ns.list("LifecyclePolicy")
    assert (policy["metadata"]["name"], policy["spec"]["rules"]) == (bucket.name, RULES)


def test_says_when_a_live_bucket_has_no_configuration(cli, store):
    error = cli.direct(store).error("import", "--live", "--pool", "old", "--bucket", store.bucket().name)
    assert "has no lifecycle configuration" in error


@pytest.mark.parametrize("command", [("export",), ("ls", "--json")], ids=["export", "ls"])
def test_reads_what_mc_prints(cli, minio, command):
    printed = minio.mc("ilm", "rule", *command, f"store/{configured(minio).name}")
    done = cli("import", *TARGET, stdin=printed)
    assert (yaml.safe_load(done.stdout)["spec"]["rules"], done.stderr) == (RULES, "")


def test_reads_what_the_aws_sdk_returns(cli, minio):
    answer = minio.s3.get_bucket_lifecycle_configuration(Bucket=configured(minio).name)
    assert cli.json("import", *TARGET, stdin=json.dumps(answer, default=str))["spec"]["rules"] == RULES


@pytest.mark.parametrize(
    "text",
    [
        yaml.safe_dump(CONFIGURATION),
        json.dumps(CONFIGURATION["Rules"]),
        re.sub(r'"[A-Z](?=\w+":)', lambda start: start[0].lower(), json.dumps(CONFIGURATION).replace('"ID"', '"Id"')),
        json.dumps(CONFIGURATION).replace('"ID"', '"Id"').replace(": 7", ": 7.0"),
        json.dumps({"Rules": [rule | {"AllVersionsExpiration": {"Days": 0}} for rule in CONFIGURATION["Rules"]]}),
    ],
    ids=["yaml", "bare list", "lower camel case", "Id and 7.0", "minio-go"],
)
def test_reads_what_other_tools_write_as_it_reads_clean_json(cli, text):
    done = cli("import", *TARGET, stdin=text)
    assert (yaml.safe_load(done.stdout)["spec"]["rules"], done.stderr) == (RULES, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_a_file_as_windows_saves_it(cli, tmp_path, encoding):
    file = tmp_path / "lifecycle.json"
    file.write_text(json.dumps(CONFIGURATION, indent=2), encoding=encoding, newline="\r\n")
    assert cli.json("import", file, *TARGET)["spec"]["rules"] == RULES


def test_text_is_still_the_same_text_after_kubectl_apply(cli, bare_ns):
    words = ["true", "yes", "on", "y", "N", "Off", "null", "007", "0x1F", "1e3", "1_000", "12:30", "2027-01-01", "~"]
    words += ["=", "a: b", "#c", " d ", "e\nf\n", "\x01\x1b\x85\u2028", "é😀", "'\"\\", "word " * 24]
    rules = [
        {
            "ID": word,
            "Status": "Enabled",
            "Filter": {"Prefix": word, "Tag": {"Key": word, "Value": word}},
            "Expiration": {"Days": 1},
        }
        for word in [*words, "<<"]
    ]
    bare_ns.kubectl("apply", "-f", "-", stdin=cli("import", *TARGET, stdin=json.dumps({"Rules": rules})).stdout)
    [policy] = bare_ns.list("LifecyclePolicy")
    stored = [(rule["id"], rule["filter"]) for rule in policy["spec"]["rules"]]
    assert stored == [(word, {"prefix": word, "tags": {word: word}}) for word in [*words, "<<"]]


def test_a_refusal_prints_no_policy(cli):
    text = json.dumps(CONFIGURATION).replace('"Prefix": "old/"', '"Suffix": ".tmp"')
    done = cli("import", *TARGET, stdin=text, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == 'error: standard input: rule "old": Filter has an unknown element, Suffix\n'


def test_refuses_input_past_the_limit(cli):
    assert "over the limit of 4 MiB" in cli.error("import", "/dev/zero", *TARGET)
