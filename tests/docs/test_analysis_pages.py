"""The pages on the log, the report and the simulator name what the code has."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
from msgspec import inspect

from picker.analysis.calculators import Profile
from picker.analysis.report import Report
from picker.analysis.sim.other_routers.registry import OTHER_ROUTERS
from picker.analysis.traces import WORKLOADS
from picker.records import DecisionRecord, FleetSnapshot, PodSnapshot

ROOT = Path(__file__).parents[2]


def section(page, heading):
    """The text under a heading, up to the next of its level or above."""
    text = (ROOT / "docs" / "reference" / page).read_text()
    level = heading.index(" ")
    return re.split(rf"^#{{1,{level}}} ", text.split(f"\n{heading}\n")[1], flags=re.M)[0]


def names(text):
    return set(re.findall(r"`([\w-]+)`", text))


def row_names(text):
    """The names in the first column of each table, without its header."""
    return names(" ".join(re.findall(r"^\|([^|]*)\|.*\n(?!\|-)", text, re.M)))


def keys(model):
    """The JSON keys of a struct, at any depth."""
    found, seen, todo = set(), set(), [inspect.type_info(model)]
    while todo:
        match todo.pop():
            case inspect.StructType(cls=cls, fields=members) if cls not in seen:
                seen.add(cls)
                found |= {each.encode_name for each in members}
                todo += [each.type for each in members]
            case inspect.UnionType(types=types):
                todo += types
            case inspect.CollectionType(item_type=item):
                todo.append(item)
    return found


def test_every_field_of_a_decision_is_described():
    text = section("decision-log.md", "## Decision fields").partition("\n### ")[0]

    assert row_names(text) == set(DecisionRecord.__struct_fields__)
    assert keys(DecisionRecord) - names(text) == set()


def test_every_field_of_a_snapshot_is_described():
    whole, _, pod = section("decision-log.md", "## Snapshot fields").partition("\n| Field of a pod")

    assert row_names(whole) == set(FleetSnapshot.__struct_fields__)
    assert row_names(pod) == set(PodSnapshot.__struct_fields__)


def test_the_report_page_names_every_json_key():
    assert keys(Report) - names(section("report.md", "## JSON keys")) == set()


def test_the_report_page_has_a_row_only_for_keys_that_exist():
    assert row_names(section("report.md", "## JSON keys")) - keys(Report) == set()


def test_the_report_page_lists_exactly_the_findings():
    files = (ROOT / "picker" / "analysis" / "report").glob("*findings.py")
    causes = {cause for path in files for cause in re.findall(r'cause="(\w+)"', path.read_text())}

    assert causes
    assert row_names(section("report.md", "## Findings")) == causes


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ("## Workloads", set(WORKLOADS)),
        ("## Pods", {each.name for each in fields(Profile)}),
        ("## Other routers' rules", {*OTHER_ROUTERS, "prefix-hash"}),
    ],
)
def test_the_simulator_page_lists_exactly_what_can_be_chosen(heading, expected):
    assert row_names(section("simulator.md", heading)) == expected
