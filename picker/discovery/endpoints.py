"""Pools that the user writes down: a comma list, or a file that is reloaded on change."""

import asyncio
import ipaddress
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path

from picker.core import Role
from picker.discovery.pool import ROLES, PoolMember
from picker.errors import InputError
from picker.files import read_small_file

FILE_POLL_S = 0.25

HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^\s:/\[\]]+)):(?P<port>\d{1,9})")
# A last label that starts with a digit is a mistyped address, which resolvers would complete.
HOST_NAME = re.compile(r"(?:[\w-]{1,63}\.)*[a-zA-Z][\w-]{0,62}\.?", re.ASCII)
_MARK = re.compile(
    r"(?<=[\s,])(?:cordoned|role\s*+=\s*+(?P<role>[^\s,]*+))(?![^\s,])", re.IGNORECASE
)
# Spreadsheets and environment files leave them in, and no address or mark holds one.
_NO_QUOTES = str.maketrans("", "", "\"'")

_log = logging.getLogger(__name__)


def join_endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_of(endpoint: str) -> str:
    return endpoint.rpartition(":")[0].strip("[]")


def is_host_name(host: str) -> bool:
    return HOST_NAME.fullmatch(host) is not None


def parse_endpoint(text: str) -> str:
    """The canonical `ip:port`, with IPv6 in brackets, or `name:port`. Nothing is resolved here."""
    text = text.strip()
    shown = repr(text[:80])
    if text.lower().startswith("https://"):
        raise InputError(f"endpoint {shown}: pods are reached over plain HTTP; write ip:port")
    bare = re.sub(r"(?i)^http://|(/v1)?/?$", "", text)
    match = HOST_AND_PORT.fullmatch(bare)
    if match is None:
        raise InputError(f"endpoint {shown} is not ip:port, such as 10.0.0.4:8000 or [::1]:8000")
    port = int(match["port"])
    if not 0 < port < 65536:
        raise InputError(f"endpoint {shown}: the port must be from 1 to 65535")
    host = match["ipv6"] or match["host"]
    if match["host"] and is_host_name(host):
        return join_endpoint(host.lower(), port)
    try:
        return join_endpoint(canonical_address(host), port)
    except InputError as error:
        raise InputError(f"endpoint {shown}: {error}") from None


def canonical_address(host: str) -> str:
    """Raises InputError unless it is an IP address that a pod can have."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        raise InputError(f"{host[:80]!r} is not an IP address") from None
    if isinstance(address, ipaddress.IPv6Address):
        if address.scope_id is not None:
            raise InputError("an address with a zone cannot be routed to")
        address = address.ipv4_mapped or address
    if address.is_unspecified:
        raise InputError("give the pod's own address, such as 127.0.0.1")
    return str(address)


def parse_endpoints(text: str) -> tuple[str, ...]:
    endpoints = _parse_list(text.translate(_NO_QUOTES))
    if not endpoints:
        raise InputError("no endpoints given: write ip:port, with commas between several")
    return tuple(dict.fromkeys(endpoints))


def _parse_list(text: str) -> list[str]:
    return [parse_endpoint(item) for item in text.split(",") if item.strip()]


def read_endpoints_file(path: Path) -> dict[str, PoolMember]:
    return _parse_file(path, read_small_file(path))


def _parse_file(path: Path, content: bytes) -> dict[str, PoolMember]:
    # JSON's rule finds UTF-8, -16 and -32, with or without a byte-order mark. Endpoints are
    # ASCII, so a comment in some other encoding does no harm.
    text = content.decode(json.detect_encoding(content), errors="replace")
    pool: dict[str, PoolMember] = {}
    stated_roles: dict[str, set[Role]] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        try:
            entry = line.partition("#")[0].translate(_NO_QUOTES).strip()
            marks = list(_MARK.finditer(entry))
            roles = {_parse_role(mark["role"]) for mark in marks if mark["role"] is not None}
            if marks:
                if _MARK.sub("", " " + entry[marks[0].start() :]).replace(",", "").strip():
                    raise InputError("only `cordoned` and `role=` may follow the addresses")
                entry = entry[: marks[0].start()]
            for endpoint in _parse_list(entry):
                stated = stated_roles[endpoint] = stated_roles.get(endpoint, set()) | roles
                if len(stated) > 1:
                    raise InputError(f"{endpoint} has two roles: for both phases write role=both")
                cordoned = pool.get(endpoint, PoolMember()).cordoned
                cordoned |= any(mark["role"] is None for mark in marks)
                pool[endpoint] = PoolMember(cordoned=cordoned, role=next(iter(stated), "both"))
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    return pool


def _parse_role(text: str) -> Role:
    role = ROLES.get(text.lower())
    if role is None:
        raise InputError(f"role {text[:40]!r} must be prefill, decode or both")
    return role


async def watch_endpoints_file(
    path: Path, on_change: Callable[[dict[str, PoolMember]], None]
) -> None:
    """Reports the file's entries, and then each change to it, until cancelled."""
    pool = previous = parsed = logged_error = None
    while True:
        try:
            content = await asyncio.to_thread(read_small_file, path)
            # Two equal reads in a row show that the writer has finished.
            settled, previous = content == previous, content
            if settled and content != parsed:
                if not content.strip():
                    raise InputError(f"{path} is empty (to mean no pods, leave a # comment in it)")
                latest = await asyncio.to_thread(_parse_file, path, content)
                parsed, logged_error = content, None
                if latest != pool:
                    pool = latest
                    on_change(pool)
        except InputError as error:
            previous = parsed = None
            if str(error) != logged_error:
                logged_error = str(error)
                _log.warning("keeping the current pool: %s", logged_error)
        await asyncio.sleep(FILE_POLL_S)
