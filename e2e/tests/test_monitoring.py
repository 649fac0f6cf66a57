"""A real Prometheus scrapes the operator, with the alert rules and the dashboard that the chart renders."""

import json
import re
from urllib.parse import urlencode

import pytest
import yaml

from harness import CHART, ROOT
from harness.bucket import Bucket
from harness.cluster import http_get
from harness.gateway import Switch
from harness.namespace import rule
from harness.process import Server, free_port, run, wait_until

SOON = {"after": "1s"}


class Prometheus(Server):
    def __init__(self, operators, rules):
        super().__init__("prometheus")
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        targets = [operator.url.removeprefix("http://") for operator in operators]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.json"],
            "scrape_configs": [{"job_name": "sluice", "honor_labels": True, "static_configs": [{"targets": targets}]}],
        }
        (self.folder / "config.json").write_text(json.dumps(config))
        (self.folder / "rules.json").write_text(json.dumps(rules))
        self.command = ["prometheus", "--config.file=config.json", f"--web.listen-address={address}"]

    def is_ready(self):
        return http_get(f"{self.url}/-/ready")[0] == 200

    def api(self, path, **parameters):
        status, body = http_get(f"{self.url}/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, f"{parameters}: {body}"
        return json.loads(body)["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.api("query", query=query)["result"]]

    def wait(self, query, values):
        wait_until(lambda: self.values(query) == values, f"{query} to be {values}", explain=lambda: self.values(query))


@pytest.fixture(scope="module")
def rendered():
    on = ",".join(f"monitoring.{part}.enabled=true" for part in ("serviceMonitor", "alerts", "dashboard"))
    output = run("helm", "template", "sluice", CHART, "--set", f"{on},monitoring.alerts.labels.release=main").stdout
    return {document["kind"]: document for document in yaml.safe_load_all(output) if document}


def test_the_service_monitor_finds_the_service_and_its_port(rendered):
    monitor, service = rendered["ServiceMonitor"]["spec"], rendered["Service"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
    assert rendered["PrometheusRule"]["metadata"]["labels"]["release"] == "main"


def test_prometheus_answers_every_dashboard_query_and_fires_alerts(
    request, rendered, bare_ns, start_operator, minio, minio2, start_proxy, sluice
):
    ns, operators = bare_ns, [start_operator(), start_operator()]
    rules = json.loads(json.dumps(rendered["PrometheusRule"]["spec"]))
    for alert in rules["groups"][0]["rules"]:
        del alert["for"]
    switch = Switch(ns, sluice, minio, minio2)
    request.addfinalizer(switch.close)
    prometheus = Prometheus([*operators, gateway := switch.gateway()], rules)
    request.addfinalizer(prometheus.kill)
    prometheus.start()

    expiring, moving, guarded, counted = (minio.bucket(versioned=True) for _ in range(4))
    for bucket in (expiring, moving, guarded, counted):
        bucket.fill("abc")
    broken = start_proxy(minio)
    broken.on(bucket=counted.name).fail()
    pool = ns.pool(minio)
    ns.policy(pool, expiring, rule(id='a "quoted"\\rule', expiration=SOON), name="expiring")
    ns.policy(pool, counted, rule(expiration=SOON), name="paused", suspend=True)
    ns.policy(ns.pool(broken, "broken"), counted, rule(expiration=SOON), name="failing")
    denied = ns.policy(ns.pool(minio, user=minio.user("no-delete", guarded)), guarded, rule(expiration=SOON))
    ns.policy_set(pool, {"names": ["no-such-bucket"]}, rule(expiration=SOON))
    ns.move(pool, ns.pool(minio2), [moving], name="moving", stage="Copy")

    prometheus.wait('sum(sluice_acts_total{act="AddMarker", source="lifecycle"})', [3])
    prometheus.wait('sluice_policy_outcomes_total{name="expiring", outcome="Expired"}', [3, 3])
    prometheus.wait(f'max(sluice_policy_overdue_seconds{{name="{denied.name}"}}) > bool 0', [1])
    prometheus.wait('max(sluice_move_versions{name="moving", state="Copied"})', [3])
    prometheus.wait("sum(sluice_buckets_held)", [5])
    assert prometheus.api("label/rule/values") == ['a "quoted"\\rule', "rule"]

    forbidding = start_proxy(minio)
    forbidding.on(bucket=counted.name).fail(403, "AccessDenied")
    locked_out = ns.policy(ns.pool(forbidding), counted, rule(expiration=SOON))
    moved = minio.bucket(versioned=True)
    ns.move(pool, ns.pool(minio2), [moved], name="done", stage="Drain", catchUpInterval="1s").wait_phase("Complete")
    moved.put("forgotten")
    for alert, name in [
        ("SluiceResourceStalled", locked_out.name),
        ("SluiceResourceWaiting", "failing"),
        ("SluiceResourceNotReady", "failing"),
        ("SluiceLateWrites", "done"),
    ]:
        prometheus.wait(f'ALERTS{{alertname="{alert}", name="{name}"}}', [1])
    prometheus.wait('ALERTS{alertname=~"SluiceResource.*", name=~"paused|expiring|moving"}', [])

    switch.move(switched := minio.bucket()).wait_phase("CutOver")
    Bucket(gateway, switched.name).put("k")
    assert http_get(f"{gateway.endpoint}/sluice-routes")[0] == 403
    prometheus.wait('sluice_gateway_routes{side="target"}', [1])

    for panel in json.loads(rendered["ConfigMap"]["data"]["sluice.json"])["panels"]:
        for target in panel.get("targets", []):
            query = target["expr"].replace("$namespace", ns.name).replace("$__rate_interval", "1m")
            wait_until(lambda query=query: prometheus.values(query), f"an answer for {panel['title']}")

    def firing():
        return {alert["labels"]["alertname"]: alert for alert in prometheus.api("alerts")["alerts"]}

    expected = {"SluiceBlockerOpen", "SluiceStoreErrors"}
    wait_until(lambda: expected <= set(firing()), "alerts", explain=firing)
    assert f"{ns.name}/{denied.name} waits for a person" in firing()["SluiceBlockerOpen"]["annotations"]["summary"]
    assert {one["health"] for one in prometheus.api("rules")["groups"][0]["rules"]} == {"ok"}

    served = set(prometheus.api("label/__name__/values"))
    assert set(re.findall(r"sluice_\w+", json.dumps(rules))) <= served
    documented = set(re.findall(r"`(sluice_\w+)`", (ROOT / "docs/reference/metrics.md").read_text()))
    assert {re.sub("_(bucket|count|sum)$", "", name) for name in served if name.startswith("sluice_")} == documented

    denied.wait_blocker().resolve("Quarantine", "kept on purpose")
    denied.delete()
    prometheus.wait(f'sluice_resource_state{{name="{denied.name}"}}', [])
    for operator in operators:
        operator.stop()
    wait_until(lambda: "SluiceAbsent" in firing() and "SluiceBlockerOpen" not in firing(), "the absence alert")
