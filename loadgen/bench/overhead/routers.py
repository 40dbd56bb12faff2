"""The routers whose overhead is measured, and which processes each is charged for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp

from loadgen.peers import PEER_PROGRAMS, SETUPS, Router, running_llm_d, running_proxy
from loadgen.stack import (
    HOST,
    Pods,
    ReplicaSlots,
    family,
    running_bare_envoy,
    running_behind_gateway,
    running_picker,
)
from picker.records import LogReader

DIRECT = "direct"
STANDALONE = "standalone"
GATEWAY = "gateway"
GRPCIO = "grpcio"  # `gateway` on the reference transport.
BASELINE = "baseline"  # The same from another checkout, which is its `program`.
ENVOY = "envoy"  # With no filter and no picker: the least that `standalone` could cost.
BUILT_IN = [GATEWAY, GRPCIO, STANDALONE, ENVOY]
PROXIES = [name for name in PEER_PROGRAMS if name not in SETUPS]


@dataclass(frozen=True, slots=True)
class Running:
    name: str
    urls: list[
        str
    ]  # One, but for `direct` and `envoy`, where the client pins each prefix to a pod.
    pods: list[str]
    router_pids: list[int] = field(default_factory=list)
    envoy_pids: list[int] = field(default_factory=list)
    log_dir: Path | None = None
    # For a router that knows of a cache only by what it sent there: a way through it to each pod.
    pinned_urls: list[str] = field(default_factory=list)

    def token_sources(self) -> list[str]:
        decisions = LogReader(self.log_dir).decisions() if self.log_dir else ()
        return sorted({each.token_source or "unread" for each in decisions})


def straight_to(pods: Sequence[str]) -> Running:
    return Running(DIRECT, [f"http://{pod}" for pod in pods], list(pods))


@contextmanager
def running_contestant(
    router: Router, pods: Pods, parent: Path, *, copies: int = 1, slowdown: float = 1.0
) -> Iterator[Running]:
    """`copies` are replicas behind a gateway, or workers standalone. `slowdown` is for llm-d."""
    name, endpoints = router.name, pods.endpoints
    folder = Path(mkdtemp(prefix=name, dir=parent))
    if name == ENVOY:
        with running_bare_envoy(endpoints, folder) as (urls, pid):
            yield Running(name, urls, endpoints, [pid])
    elif name == STANDALONE:
        with running_picker(folder, [*pods.picker_flags, f"--workers={copies}"]) as picker:
            processes = family(picker.pid)
            envoys = [pid for pid, program in processes.items() if program == "envoy"]
            others = [pid for pid in processes if pid not in envoys]
            yield Running(name, [picker.url], endpoints, others, envoys, picker.log_dir)
    elif router.program is None or name == BASELINE:
        # A variable and not a flag, which a release from before there was a choice would refuse.
        environment = [] if name == GATEWAY else ["PICKER_TRANSPORT=grpcio"]
        environment += [f"PYTHONPATH={router.program}"] if router.program else []
        slots = ReplicaSlots(folder, copies, pods.picker_flags, linked=copies > 1)
        with running_behind_gateway(slots, folder, environment) as (gateway, pickers):
            pids = [pid for picker in pickers for pid in family(picker)]
            yield Running(name, [gateway.url], endpoints, pids, [gateway.pid], slots.log_dir)
    elif name in SETUPS:
        with running_llm_d(router.program, name, endpoints, folder, slowdown) as (gateway, pid):
            pinned = [gateway.url_pinned_to(pod) for pod in endpoints]
            yield Running(name, [gateway.url], endpoints, [pid], [gateway.pid], pinned_urls=pinned)
    else:
        with running_proxy(router, endpoints, folder) as (port, pid):
            yield Running(name, [f"http://{HOST}:{port}"], endpoints, list(family(pid)))
