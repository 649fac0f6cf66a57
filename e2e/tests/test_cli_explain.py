"""`sluice explain` where several policies are on one bucket."""

from harness.commands import Commands
from harness.namespace import PAST, rule


def test_explain_counts_other_namespaces_policies_and_says_when_it_cannot_read_them(
    cli, cluster, new_namespace, minio, minio2
):
    ours, theirs, bucket = new_namespace(), new_namespace(), minio.bucket(versioned=True)
    bucket.put("a")
    policy = ours.policy(ours.pool(minio), bucket, rule("monthly", expiration={"days": 30}))
    other = theirs.policy(theirs.pool(minio, endpoint=f"{minio.endpoint}/"), bucket, rule("now", expiration=PAST))

    def explain(commands):
        found = commands.json("explain", policy.name, "a")
        [line] = found["entries"]
        return (line["reason"], line["ruleId"], line.get("policy"), found.get("countsAllPolicies")), str(found["notes"])

    name = f"{theirs.name}/{other.name}"
    assert explain(cli.within(ours))[0] == ("AddMarker", "now", name, True)
    assert f"to be hidden under a marker (policy {name})" in cli.within(ours)("explain", policy.name, "a").stdout

    account = f"{ours.name}:tenant"
    ours.kubectl("create", "serviceaccount", "tenant")
    ours.kubectl("create", "rolebinding", "view", "--clusterrole=sluice-viewer", f"--serviceaccount={account}")
    ours.kubectl("create", "rolebinding", "keys", "--clusterrole=sluice-pools", f"--serviceaccount={account}")
    token = ours.kubectl("create", "token", "tenant").stdout.strip()
    tenant = Commands(cli.binary, env={"KUBECONFIG": str(cluster.write_kubeconfig(token, ours.name))})
    verdict, notes = explain(tenant)
    assert (verdict, f"Namespaces read: {ours.name}." in notes) == (("NotDue", "monthly", None, False), True)

    other.patch(suspend=True)
    assert explain(cli.within(ours))[0] == ("NotDue", "monthly", None, True)
    theirs.policy(theirs.pool(minio2), bucket, rule("elsewhere", expiration=PAST))
    verdict, notes = explain(cli.within(ours))
    assert (verdict, minio2.endpoint in notes) == (("NotDue", "monthly", None, False), True)
