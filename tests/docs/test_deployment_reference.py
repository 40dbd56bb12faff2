"""The tables about the chart, the built-in Envoy and llm-d, held against what they describe."""

import json
import re

import yaml

from picker.cli.serve import serve
from picker.envoy.replies import _ANSWERS
from tests.support.real_parts.control_plane import CHART, ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_page_has_every_chart_value_with_its_default_and_no_other():
    rows = dict(re.findall(r"(?m)^\| `([\w.]+)` \|([^|]*)\|", page("reference/chart-values.md")))

    def flattened(values, prefix=""):
        for key, value in values.items():
            if isinstance(value, dict) and value and prefix + key not in rows:
                yield from flattened(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    defaults = dict(flattened(yaml.safe_load((CHART / "values.yaml").read_text())))

    assert set(rows) == set(defaults)
    # The page describes the others in words: the empty ones, and the maps.
    plain = {k: v for k, v in defaults.items() if v not in ("", []) and not isinstance(v, dict)}
    assert {key: yaml.safe_load(rows[key].strip(" `")) for key in plain} == plain


def test_the_pages_name_every_gateway_provider():
    schema = json.loads((CHART / "values.schema.json").read_text())
    providers = schema["properties"]["gateway"]["properties"]["provider"]["enum"]

    assert [
        name for name in providers if f"`{name}`" not in page("reference/chart-values.md")
    ] == []
    assert [name for name in providers if f"`{name}`" not in page("reference/kubernetes.md")] == [
        "other"
    ]


def test_the_refusals_are_real_and_include_each_of_envoys_own():
    rows = re.findall(r"(?m)^\| ([\d, ]+) \| `(\w+)` \|", page("reference/envoy.md"))
    source = "".join(path.read_text() for path in (ROOT / "picker").rglob("*.py"))

    assert {(str(status), kind) for kind, (status, _) in _ANSWERS.items()} <= set(rows)
    assert [kind for _, kind in rows if f'"{kind}"' not in source] == []


def test_the_picker_takes_every_flag_that_the_llm_d_guide_names():
    named = set(re.findall(r"`(--[a-z-]+)`", page("guides/llm-d.md")))

    assert len(named) > 20
    assert named <= {flag for option in serve.params for flag in option.opts}
