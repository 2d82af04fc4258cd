"""Prometheus's own checker, on the metrics and the alerts."""

from pathlib import Path

import yaml

from tests.deploy.programs import DEPLOY, output_of
from tests.support.commands import DUMMY_FLAGS
from tests.support.server import serve

ALERT_CASES = Path(__file__).with_name("alert_cases.yml")


def test_the_metrics_pass_its_lint(dummy_model):
    with serve(dummy_model, *DUMMY_FLAGS, "--workers", 2) as server:
        server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2})
        server.http.post("/v1/completions", json={"prompt": "a", "model": "another"})
        page = server.http.get("/metrics").text
    assert "baton_worker_info" in page
    assert "baton_request_success_total" in page
    output_of("promtool", "check", "metrics", stdin=page)


def test_each_alert_fires_when_it_should_and_only_then():
    output_of("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    output_of("promtool", "test", "rules", ALERT_CASES)

    groups = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    tests = yaml.safe_load(ALERT_CASES.read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    covered = {(case["alertname"], bool(case.get("exp_alerts"))) for case in cases}
    alerts = [rule["alert"] for group in groups for rule in group["rules"]]
    assert covered == {(alert, fires) for alert in alerts for fires in (False, True)}
