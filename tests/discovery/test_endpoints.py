import asyncio
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.discovery import endpoints as _endpoints
from picker.discovery.endpoints import (
    parse_endpoint,
    parse_endpoints,
    read_endpoints_file,
    watch_endpoints_file,
)
from picker.discovery.pool import PoolMember
from picker.errors import InputError
from tests.support.waiting import until

A, B = "10.0.0.4:8000", "[fd00::4]:8000"


@pytest.mark.parametrize(
    ("text", "endpoint"),
    [
        (f" {A} ", A),
        (f"http://{A}/", A),
        (f"HTTP://{A}/v1", A),
        ("[FD00:0::4]:08000", B),
        ("[::ffff:10.0.0.4]:8000", A),
        ("http://vLLM.Internal:8000/v1", "vllm.internal:8000"),
    ],
)
def test_spellings_of_one_pod_agree(text, endpoint):
    assert parse_endpoint(text) == endpoint


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("10.0.0.4", "is not ip:port"),
        ("fd00::4:8000", "is not ip:port"),
        (f"{A}/metrics", "is not ip:port"),
        ("10.0.4:8000", "not an IP address"),
        ("10.0.0.4:0", "from 1 to 65535"),
        ("0.0.0.0:8000", "own address"),
        (f"https://{A}", "plain HTTP"),
        (" , ", "no endpoints"),
    ],
)
def test_mistake_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_endpoints(text)


def test_list_keeps_its_order_without_repeats():
    assert parse_endpoints(f"{B}, {A},http://{B},") == (B, A)


@given(st.ip_addresses().filter(lambda ip: int(ip) not in (0, 0xFFFF << 32)), st.integers(1, 65535))
def test_canonical_form_is_stable(ip, port):
    endpoint = parse_endpoint(f"[{ip.exploded}]:{port}" if ip.version == 6 else f"{ip}:{port}")
    assert parse_endpoint(endpoint) == endpoint


@given(st.text("0123456789.:[]/%af ²\n\0", max_size=20) | st.text())
def test_any_text_is_an_endpoint_or_a_one_line_error(text):
    for candidate in (text, f"{text}:80"):
        try:
            outcome = parse_endpoint(candidate)
        except InputError as error:
            outcome = str(error)
        assert len(outcome.splitlines()) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_file_is_read_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "pods"
    path.write_bytes(newline.join([A, "# café", "", f"\t{B}  # spare", A]).encode(encoding))
    assert read_endpoints_file(path) == {A: PoolMember(), B: PoolMember()}


@pytest.mark.parametrize("mark", [" cordoned", "\tCordoned  # a trial", ", cordoned"])
def test_a_pod_can_be_marked_cordoned(tmp_path, mark):
    path = tmp_path / "pods"
    path.write_text(f"{A}{mark}\n{B} # cordoned\n{A}\n")
    assert read_endpoints_file(path) == {A: PoolMember(cordoned=True), B: PoolMember()}


@pytest.mark.parametrize(
    ("marks", "member"),
    [
        ("role=prefill", PoolMember(role="prefill")),
        (", Role = Decode ,cordoned", PoolMember(role="decode", cordoned=True)),
        ('cordoned\trole="prefill"', PoolMember(role="prefill", cordoned=True)),
        ("role=prefill-decode", PoolMember(role="both")),
    ],
)
def test_a_pod_can_be_given_a_role(tmp_path, marks, member):
    path = tmp_path / "pods"
    path.write_text(f"{A} {marks}\n{B} # role=decode\n{A}\n")
    assert read_endpoints_file(path) == {A: member, B: PoolMember()}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{A} role=prefil", "must be prefill, decode or both"),
        (f"{A} role=", "must be prefill, decode or both"),
        (f"{A} role=prefill\n{A} role=decode", "has two roles"),
        (f"{A} role=prefill, {B}", "may follow the addresses"),
        ("role=prefill", "is not ip:port"),
    ],
)
def test_mistaken_role_is_named(tmp_path, line, cause):
    path = tmp_path / "pods"
    path.write_text(line)
    with pytest.raises(InputError, match=cause):
        read_endpoints_file(path)


def test_quotes_are_dropped(tmp_path):
    path = tmp_path / "pool.csv"
    path.write_text('"10.0.0.4:8000","role=prefill"\n"[::1]:8000 cordoned"\n')

    assert read_endpoints_file(path) == {
        "10.0.0.4:8000": PoolMember(role="prefill"),
        "[::1]:8000": PoolMember(cordoned=True),
    }
    assert parse_endpoints("'10.0.0.4:8000,10.0.0.5:8000'") == ("10.0.0.4:8000", "10.0.0.5:8000")


def test_file_errors_name_the_place(tmp_path):
    path = tmp_path / "pods"
    with pytest.raises(InputError, match="No such file"):
        read_endpoints_file(path)
    path.write_text(f"{A}\n\n10.0.0.5\n")
    with pytest.raises(InputError, match=r"pods, line 3: endpoint '10\.0\.0\.5'"):
        read_endpoints_file(path)


async def test_watcher_reports_only_sound_changes(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(_endpoints, "FILE_POLL_S", 0.005)
    path, pools = tmp_path / "pods", []

    def save(text):
        (tmp_path / "next").write_text(text)
        (tmp_path / "next").replace(path)

    save(A)
    watcher = asyncio.create_task(watch_endpoints_file(path, pools.append))
    await until(lambda: pools)
    for count, spoil in enumerate([lambda: save(f"{A}\n10.0."), lambda: save(""), path.unlink], 1):
        spoil()
        await until(lambda count=count: len(caplog.messages) >= count)
        await asyncio.sleep(0.05)
    save(f"{A}\n{B}")
    await until(lambda: len(pools) == 2)
    save("# Scaled to zero.")
    await until(lambda: len(pools) == 3)
    watcher.cancel()
    with suppress(asyncio.CancelledError):
        await watcher
    assert list(map(tuple, pools)) == [(A,), (A, B), ()]
    assert len(caplog.messages) == 3
