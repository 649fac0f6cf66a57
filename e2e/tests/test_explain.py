"""`kubectl explain` is the manual of every field."""

import pytest

from harness.cluster import API_VERSION

KINDS = ["StoragePool", "LifecyclePolicy", "LifecycleBlocker", "PoolDecommission", "BucketMove", "PoolRebalance"]
KINDS += ["LifecyclePolicySet"]


def fields(schema, path):
    """Each field below `schema`, by the path that kubectl takes."""
    for name, field in schema.get("properties", {}).items():
        # Kubernetes describes it, by a reference.
        if (len(path), name) != (1, "metadata"):
            yield ".".join([*path, name]), field
            yield from fields(field, [*path, name])
    for inner in ("items", "additionalProperties"):
        if isinstance(schema.get(inner), dict):
            yield from fields(schema[inner], path)


@pytest.mark.parametrize("kind", KINDS)
def test_every_field_is_described(cluster, kind):
    assert sorted(cluster.sluice_kinds()) == sorted(KINDS)
    served = cluster.request("GET", f"/openapi/v3/apis/{API_VERSION}")["components"]["schemas"]
    (schema,) = (schema for name, schema in served.items() if name.endswith(f".{kind}"))
    described = {path: field.get("description", "") for path, field in [(kind, schema), *fields(schema, [kind])]}
    assert {f"{kind}.spec", f"{kind}.status"} < set(described)
    assert [path for path, text in described.items() if not text.strip() or "Auto-generated" in text] == []

    deepest = max(described, key=lambda path: path.count("."))
    shown = cluster.tool("kubectl", "explain", deepest).stdout
    assert "".join(described[deepest].split()) in "".join(shown.split())
