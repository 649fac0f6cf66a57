"""`sluice status` and `sluice blockers`, and what every command shares."""

import os
import pty
import select

import pytest

from harness.namespace import Namespace, rule
from harness.process import run, running, wait_until

EXPIRE = rule(expiration={"date": "2020-01-01"})


def blocker(ns, name, subject="logs", kind="LifecyclePolicy", phase="Open", **spec):
    """One that no operator is looking at, so that it keeps exactly what a command wrote."""
    spec = {"stream": "Bootstrap", "reason": "AccessDenied", "bucket": "logs", "key": "a"} | spec
    spec["subjectRef"] = {"kind": kind, "name": subject, "uid": "0"}
    made = ns.create("LifecycleBlocker", name, **{field: value for field, value in spec.items() if value})
    made.merge({"status": {"phase": phase}})
    return made


@pytest.fixture
def refused(ns, minio):
    """A policy whose keys may not delete, with its bucket, its user and its blocker."""
    bucket = minio.bucket(versioned=True)
    user = minio.user("no-delete", bucket)
    bucket.write("a\x1b[2J", "v1")
    policy = ns.policy(ns.pool(minio, user=user), bucket, EXPIRE)
    return policy, bucket, user, policy.wait_blocker()


def test_status_shows_a_blocker_and_retry_resolves_it(cli, ns, minio, refused):
    (policy, bucket, user, stuck), cli = refused, cli.within(ns)
    policy.wait_condition(status="False", reason="AccessDenied")
    status = cli.json("status")
    assert [(row["name"], row["reason"]) for row in status["policies"]] == [(policy.name, "AccessDenied")]
    assert [(row["name"], row["key"]) for row in status["blockers"]] == [(stuck.name, "a\x1b[2J")]
    shown = cli("status").stdout
    assert r"a\u{1b}[2J" in shown and "\x1b" not in shown and minio.endpoint in shown

    minio.grant(user, "all")
    assert cli("blockers", "retry", stuck.name).stdout == f"{stuck.name}: Retry\n"
    bucket.wait_shapes({"a\x1b[2J": "v1,M"})
    stuck.wait_phase("Resolved")
    assert cli.json("status")["blockers"] == []
    assert "resolved already" in cli.error("blockers", "retry", stuck.name)


def test_quarantine_sets_a_key_aside_and_explain_says_so(cli, ns, refused):
    (policy, _, _, stuck), cli = refused, cli.within(ns)
    cli("blockers", "quarantine", "--policy", policy.name, "-m", "kept for an audit")
    assert stuck.wait_phase("Quarantined")["resolutionReason"] == "kept for an audit"
    assert f"sluice blockers resume {stuck.name}" in cli("explain", policy.name, "a\x1b[2J").stdout


def test_status_shows_the_progress_of_a_move(cli, ns, minio, minio2):
    bucket = minio.bucket(versioned=True)
    bucket.fill(["a", "b"])
    ns.move(ns.pool(minio), ns.pool(minio2), [bucket], stage="Drain").wait_phase("Complete")
    [move] = cli.within(ns).json("status")["moves"]
    assert (move["phase"], move["percent"], move["copiedBytes"]) == ("Complete", 100, 4)
    assert "█ 100%" in cli.within(ns)("status").stdout


def test_status_shows_a_rebalance_with_its_reason_and_message(cli, ns, minio, minio2):
    pools, cli = [ns.pool(minio).ref, ns.pool(minio2).ref], cli.within(ns)
    rebalance = ns.create("PoolRebalance", "even-out", poolRefs=pools)
    message = rebalance.wait_condition("Ready", "False", "NoCapacity")["message"]
    row = {"name": "even-out", "stage": "Plan", "phase": "Planning", "ready": "False", "reason": "NoCapacity"}
    assert cli.json("status")["rebalances"] == [row | {"namespace": ns.name, "message": message}]
    *_, heading, shown, note = cli("status").stdout.splitlines()
    assert heading.split() == ["REBALANCE", "STAGE", "PHASE", "READY", "REASON"]
    assert (shown.split(), note) == (list(row.values()), f"  even-out: {message}")


@pytest.mark.slow
def test_status_watch_redraws_a_terminal_and_outlasts_an_outage(cli, empty_cluster):
    empty_cluster.install()
    ns, (reader, terminal), screen = Namespace(empty_cluster), pty.openpty(), bytearray()
    cli = cli.within(ns)

    def shows(text):
        if select.select([reader], [], [], 0)[0]:
            screen.extend(os.read(reader, 65536))
        return text in screen.rpartition(b"\x1b[2J")[2]

    with running([cli.binary, "status", "-w", *cli.flags], cli.env, stdout=terminal, stderr=terminal):
        wait_until(lambda: shows(b"No Sluice resources"), "the first look")
        empty_cluster.kill()
        wait_until(lambda: shows(b"cannot list"), "a warning")
        empty_cluster.start()
        empty_cluster.wait_for_crds()
        blocker(ns, "late")
        wait_until(lambda: shows(b"AccessDenied"), "the change")
        assert not shows(b"No Sluice resources")
    os.close(reader)
    os.close(terminal)


def test_status_watch_prints_each_change(cli, bare_ns, tmp_path):
    cli, screen = cli.within(bare_ns), tmp_path / "screen"
    with screen.open("w") as out, running([cli.binary, "status", "--watch", *cli.flags], cli.env, stdout=out):
        wait_until(lambda: "No Sluice resources" in screen.read_text(), "the first look")
        blocker(bare_ns, "late")
        wait_until(lambda: "late" in screen.read_text(), "the change")
    assert screen.read_text().count("No Sluice resources") == 1


@pytest.mark.parametrize(
    ("selection", "chosen"),
    [
        (["--all"], ["guard", "move", "other", "plain"]),
        (["--policy", "logs"], ["guard", "plain"]),
        (["--move", "logs"], ["move"]),
        (["--reason", "AccessDenied", "--bucket", "logs"], ["move", "plain"]),
        (["aside", "plain"], ["aside", "plain"]),
        (["--all", "--dry-run"], []),
    ],
    ids=lambda words: " ".join(words),
)
def test_resume_changes_only_what_is_selected(cli, bare_ns, selection, chosen):
    blocker(bare_ns, "plain")
    blocker(bare_ns, "guard", reason="GuardExceeded", key=None)
    blocker(bare_ns, "move", kind="PoolDecommission")
    blocker(bare_ns, "other", subject="other", bucket="other")
    blocker(bare_ns, "aside", phase="Quarantined")
    blocker(bare_ns, "done", phase="Resolved")
    cli.within(bare_ns)("blockers", "resume", *selection)
    found = bare_ns.list("LifecycleBlocker")
    assert [item["metadata"]["name"] for item in found if item["status"]["resolution"] == "Resume"] == chosen


def test_a_bad_request_changes_no_blocker(cli, bare_ns):
    plain, cli = blocker(bare_ns, "plain"), cli.within(bare_ns)
    blocker(bare_ns, "whole", key=None)
    assert "required" in cli.error("blockers", "resume", code=2)
    assert "no LifecycleBlocker named typo" in cli.error("blockers", "resume", "plain", "typo")
    assert "no open blocker matches" in cli.error("blockers", "resume", "--bucket", "typo")
    assert "must say why" in cli.error("blockers", "quarantine", "plain", "-m", " ")
    assert "names no key" in cli.error("blockers", "quarantine", "plain", "whole", "-m", "why")
    assert plain.status["resolution"] == "Pending"


def test_honours_kubeconfig_context_and_all_namespaces(cli, cluster, new_namespace):
    first, second = new_namespace(), new_namespace()
    made = [blocker(first, "one"), blocker(second, "two")]
    config = ("--kubeconfig", cluster.kubeconfig)
    assert [row["name"] for row in cli.json("status", *config, "-n", second.name)["blockers"]] == ["two"]
    assert f"{first.name}/one" in cli("status", *config, "--context", "e2e", "-A").stdout
    assert len(cli.json("blockers", "retry", "--all", "-A", *config)["blockers"]) == 2
    assert [one.status["resolution"] for one in made] == ["Retry", "Retry"]
    assert "typo" in cli.error("status", *config, "--context", "typo")
    assert "found no cluster" in cli.error("status")


def test_runs_as_a_kubectl_plugin(sluice, bare_ns, tmp_path):
    (tmp_path / "kubectl-sluice").symlink_to(sluice)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    shown = bare_ns.cluster.tool("kubectl", "sluice", "status", "-n", bare_ns.name, env=env).stdout
    assert shown == f"No Sluice resources in namespace {bare_ns.name}.\n"
    assert "Usage: kubectl sluice plan" in run("kubectl", "sluice", "plan", "--help", env=env).stdout


def test_bash_completes_commands(cli):
    script = cli("completion", "bash").stdout
    script += 'COMP_WORDS=(sluice blockers qu); COMP_CWORD=2; _sluice sluice qu blockers; echo "${COMPREPLY[@]}"'
    assert run("bash", stdin=script).stdout == "quarantine\n"
