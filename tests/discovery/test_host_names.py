"""Host names in a written pool. The resolver is a table, so no query leaves the machine."""

import asyncio
import socket
import threading

import pytest

from picker.discovery import endpoints, host_names
from picker.discovery.host_names import look_up
from picker.discovery.pool import PoolMember
from picker.errors import InputError
from picker.server import membership as _membership
from picker.server.membership import Membership, written_pool
from picker.server.settings import Settings
from tests.support.waiting import until


class Resolver(dict):
    """Names and their addresses. A function in place of the addresses is called for them."""

    look_ups = 0

    def __call__(self, name, *_, **__):
        self.look_ups += 1
        found = self.get(name)
        if not (found := found() if callable(found) else found):
            raise socket.gaierror
        return [(0, socket.SOCK_STREAM, 0, "", (address, 0)) for address in found]

    async def asked_again(self):
        before = self.look_ups
        await until(lambda: self.look_ups > before + 6)


@pytest.fixture
def dns(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", resolver := Resolver())
    monkeypatch.setattr(host_names, "LOOK_UP_S", 0.02)
    monkeypatch.setattr(host_names, "_RETRY_S", 0.001)
    monkeypatch.setattr(endpoints, "FILE_POLL_S", 0.005)
    return resolver


@pytest.fixture
async def follow(dns, tmp_path):
    """Starts on a file with this text. Gives the membership, and each pool that it reports."""
    started = []

    async def start(text):
        (tmp_path / "pods").write_text(text)
        started.append(membership := Membership(Settings(endpoints_file=tmp_path / "pods")))
        await membership.start((pools := []).append)
        return membership, pools

    yield start
    for membership in started:
        await membership.close()


@pytest.mark.parametrize(
    ("answers", "addresses"),
    [
        (["10.0.0.5", "10.0.0.4", "10.0.0.5"], ("10.0.0.4", "10.0.0.5")),
        (["fd00::4", "10.0.0.4", "fd00::5", "::ffff:10.0.0.5"], ("10.0.0.4", "10.0.0.5")),
        (["fd00::4", "fe80::4%eth0"], ("fd00::4",)),
        (["0.0.0.0", "::"], ()),
    ],
)
def test_each_host_counts_once(dns, answers, addresses):
    dns["vllm"] = answers
    assert look_up("vllm") == addresses


def test_a_name_has_a_bounded_number_of_addresses(dns):
    dns["vllm"] = [f"fd00::{number:x}" for number in range(1, 2000)]
    assert len(look_up("vllm")) == host_names.MAX_ADDRESSES


def test_marks_apply_to_every_address_and_add_up(dns, tmp_path):
    dns.update(old=["10.0.0.1", "10.0.0.2"], new=["10.0.0.3", "10.0.0.4"], alias=["10.0.0.4"])
    text = "old:80 cordoned\nnew:80 role=prefill\n10.0.0.3:80 cordoned\nalias:80 role=decode"
    (tmp_path / "pods").write_text(text)

    assert written_pool(Settings(endpoints_file=tmp_path / "pods")) == {
        "10.0.0.1:80": PoolMember(cordoned=True),
        "10.0.0.2:80": PoolMember(cordoned=True),
        "10.0.0.3:80": PoolMember(cordoned=True, role="prefill"),
        "10.0.0.4:80": PoolMember(role="both"),
    }


async def test_the_pool_follows_a_name_and_outlasts_a_failed_look_up(dns, follow, caplog):
    dns["vllm"] = ["10.0.0.4", "10.0.0.5"]
    membership, pools = await follow("vllm:80")
    dns["vllm"] = ["10.0.0.5", "10.0.0.4"]
    await dns.asked_again()
    del dns["vllm"]
    await dns.asked_again()
    assert membership.unresolved_names == ("vllm",)

    dns["vllm"] = ["10.0.0.5", "10.0.0.6"]
    await until(lambda: len(pools) > 1)

    assert list(map(list, pools)) == [
        ["10.0.0.4:80", "10.0.0.5:80"],
        ["10.0.0.5:80", "10.0.0.6:80"],
    ]
    assert membership.unresolved_names == ()
    assert caplog.text.count("cannot resolve the host name vllm") == 1


async def test_a_name_that_is_not_up_yet_joins_later(dns, follow):
    membership, pools = await follow("10.0.0.4:80\nlate:80")
    assert (list(pools[0]), membership.unresolved_names) == (["10.0.0.4:80"], ("late",))

    dns["late"] = ["10.0.0.5"]
    await until(lambda: "10.0.0.5:80" in pools[-1])


async def test_start_up_waits_for_the_first_pod(dns, follow):
    dns["vllm"] = lambda: dns.look_ups > 3 and ["10.0.0.4"]
    _, pools = await follow("vllm:80")
    assert list(pools[0]) == ["10.0.0.4:80"]


def test_a_typo_is_named(dns, monkeypatch):
    monkeypatch.setattr(_membership, "START_UP_WAIT_S", 0.01)
    with pytest.raises(InputError, match="cannot resolve the host name 'vlm'"):
        Membership(Settings(endpoints="vlm:80"))
    with pytest.raises(InputError, match="'vlm'"):
        Membership(Settings(endpoints="10.0.0.4:80,vlm:80"), needs_every_name=True)


async def test_a_look_up_that_hangs_holds_up_no_other_change(dns, follow, tmp_path):
    dns.update(stuck=["10.0.0.4"], other=["10.0.0.5"])
    membership, pools = await follow("stuck:80\nother:80")
    released, waiting = threading.Event(), []
    dns["stuck"] = lambda: waiting.append(1) or not released.wait(60)
    try:
        await until(lambda: waiting)
        dns["other"] = ["10.0.0.6"]
        (tmp_path / "pods").write_text("stuck:80 cordoned\nother:80")
        await until(lambda: membership.cordoned == {"10.0.0.4:80"} and "10.0.0.6:80" in pools[-1])
        assert len(waiting) == 1
    finally:
        released.set()


async def test_a_pod_stays_when_a_slow_name_takes_the_place_of_its_address(
    dns, follow, tmp_path, monkeypatch
):
    monkeypatch.setattr(host_names, "LOOK_UP_S", 60)
    _, pools = await follow("10.0.0.4:80\n10.0.0.9:80")
    released = threading.Event()
    dns["vllm"] = lambda: released.wait(60) and ["10.0.0.4", "10.0.0.5"]
    (tmp_path / "pods").write_text("vllm:80\n10.0.0.9:80")
    await until(lambda: dns.look_ups)
    await asyncio.sleep(0.05)
    released.set()

    await until(lambda: len(pools) > 1)
    assert list(pools[1]) == ["10.0.0.4:80", "10.0.0.5:80", "10.0.0.9:80"]
