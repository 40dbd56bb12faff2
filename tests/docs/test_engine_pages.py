"""The pages on engines, routing and limits, held to the code that they describe."""

import re
from pathlib import Path

import pytest

from picker.core.scoring.scorer import PodInputs, RequestInputs, cost_terms
from picker.discovery import endpoints, host_names
from picker.doctor.columns import DOCTOR_COLUMNS
from picker.doctor.findings import SEVERITIES
from picker.doctor.pool_checks import FALLBACK_FIXES
from picker.engines import engine, pod_api
from picker.engines.events import stream, zmtp
from picker.engines.vllm import kv_events, metrics
from picker.envoy import shapes
from picker.extproc.transports.http2 import connection, service, socket
from picker.files import MAX_FILE_BYTES
from picker.prompts import request
from picker.prompts.tokenizers import local
from picker.records import usage, writer
from picker.replicas import mesh, replicas, reservations
from picker.server import Settings
from picker.server.workers import ports

DOCS = Path(__file__).parents[2] / "docs"


def section(page, heading):
    """The text under a heading, up to the next heading of any level."""
    text = (DOCS / page).read_text()
    return re.split(r"^#+ ", text.split(f"# {heading}\n")[1], flags=re.M)[0]


def table(text):
    """Each row's other cells, by its first. Headings are left out."""
    lines = re.sub(r"^\|.*\n\|---.*\n", "", text, flags=re.M).splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:1] == "|"]
    return {first: others for first, *others in rows}


def mib(size_bytes):
    return f"{size_bytes >> 20} MiB"


def test_the_doctors_page_lists_each_check_with_its_severity():
    listed = {
        name.strip("`"): severity
        for heading, severity in (("Problems", "problem"), ("Advice", "advice"))
        for name in table(section("reference/doctor.md", heading))
    }

    assert listed == SEVERITIES


def test_the_doctors_page_explains_each_column():
    listed = table(section("reference/doctor.md", "`picker doctor`"))

    assert list(listed) == [column.title for column in DOCTOR_COLUMNS]


def test_each_fallback_that_the_doctor_names_can_be_looked_up():
    causes = " ".join(table(section("reference/engines.md", "Fallback causes")))

    assert set(FALLBACK_FIXES) <= set(re.findall(r"`(\w+)`", causes))


def test_the_example_of_an_endpoints_file_is_valid(tmp_path):
    example = section("reference/engines.md", "Naming the pool").split("```")[1]
    (path := tmp_path / "pods.txt").write_text(example.removeprefix("text"))

    pool = endpoints.read_endpoints_file(path)

    assert [(member.cordoned, member.role) for member in pool.values()] == [
        *((False, "both"), (True, "both"), (False, "prefill"), (False, "both"))
    ]


@pytest.mark.parametrize("pod", range(3))
def test_the_worked_example_follows_from_the_cost(pod):
    rows = table(section("design/routing.md", "A worked example"))
    shown = {name.split("`")[1]: float(row[pod].replace(",", "")) for name, row in rows.items()}
    inputs = {name: shown.pop(name) for name in PodInputs.__struct_fields__ if name in shown}

    terms = cost_terms(RequestInputs(8000, 1e-4), PodInputs(s_per_token=1e-4, **inputs))

    assert shown.pop("cost_s") == round(terms.total_s, 2)
    assert shown == {name: round(getattr(terms, name), 2) for name in shown}


def test_the_limits_page_gives_each_flags_default():
    stated = re.findall(r"`--([a-z-]+)`, ([\d,]*\d)", (DOCS / "reference/limits.md").read_text())

    assert len(stated) >= 9
    for flag, value in stated:
        assert getattr(Settings(), flag.replace("-", "_")) == int(value.replace(",", "")), flag


BOUNDS = {
    "Built-in Envoy: open requests": [shapes.MAX_OPEN_REQUESTS],
    "Tokens read": [request.MAX_TOKENS],
    "Text for the local tokenizer": [mib(local.MAX_TOKENIZED_BYTES)],
    "A body, without its media": [mib(request.MAX_DECODED_BYTES)],
    "A compressed body": [mib(request.MAX_UNZIPPED_BYTES)],
    "JSON": [request.MAX_JSON_CONTAINERS, request.MAX_JSON_VALUES],
    "A pod's metrics or model list": [mib(pod_api.MAX_PAGE_BYTES), metrics.MAX_SAMPLES],
    "Models and ranks of one pod": [pod_api.MAX_MODELS, engine.MAX_RANKS],
    "A batch of KV events": [mib(zmtp.MAX_FRAME_BYTES), kv_events.MAX_EVENTS],
    "Batches waiting for a missed one": [stream.MAX_HELD_BATCHES, mib(stream.MAX_HELD_BYTES)],
    "Addresses of one host name": [host_names.MAX_ADDRESSES],
    "A config, endpoints or keys file": [mib(MAX_FILE_BYTES)],
    "Connections to a gRPC port": [socket.MAX_CONNECTIONS, ports.MAX_CONNECTIONS],
    "gRPC streams": [connection.MAX_STREAMS, service.MAX_CALLS],
    "A gateway that reads nothing": [f"{socket.STALL_LIMIT_S:g} s"],
    "Other replicas": [mesh.MAX_PEERS],
    "Open requests of one other replica": [reservations.MAX_RESERVATIONS_PER_PEER],
    "Copying the index to a new replica": [f"{replicas.SNAPSHOTS_S:g} s"],
    "Lines waiting for the disk": [mib(writer.MAX_QUEUED_BYTES)],
    "A compressed response": [mib(usage.MAX_INFLATED_BYTES)],
}


@pytest.mark.parametrize("what", BOUNDS)
def test_the_limits_page_gives_the_codes_bounds(what):
    stated, _ = table((DOCS / "reference/limits.md").read_text())[what]

    for bound in BOUNDS[what]:
        assert re.search(rf"\b{bound:,}\b" if isinstance(bound, int) else rf"\b{bound}", stated)
