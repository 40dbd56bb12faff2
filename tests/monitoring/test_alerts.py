from pathlib import Path

import yaml

from tests.support.real_parts.prometheus import ALERTS, ROOT, alert_rules, promtool

CASES = Path(__file__).with_name("alert_cases.yaml")


def test_the_rules_are_valid():
    promtool("check", "rules", "--lint-fatal", ALERTS)


def test_alerts_fire_on_faults_and_on_nothing_else():
    promtool("test", "rules", CASES)


def test_each_alert_has_a_firing_case_and_a_section_in_the_docs():
    names = {rule["alert"] for rule in alert_rules()}
    cases = yaml.safe_load(CASES.read_text())["tests"]
    checks = [check for case in cases for check in case.get("alert_rule_test", ())]
    lines = (ROOT / "docs" / "reference" / "metrics.md").read_text().splitlines()

    assert {check["alertname"] for check in checks if check["exp_alerts"]} == names
    assert {line.removeprefix("### ") for line in lines if line.startswith("### Picker")} == names
