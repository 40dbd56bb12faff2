"""The routers that a comparison can start: ours under any policy, and other projects' programs."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import click

from loadgen.peers.llm_d import SETUPS, running_llm_d
from loadgen.stack import HOST, Pods, free_ports, running_picker, running_program
from picker.core import POLICIES
from picker.errors import InputError

LLM_D = "llm-d"
# Each peer has the name of its rule in `picker simulate`; the value is the program that it needs.
PEER_PROGRAMS = {
    "sglang": "sglang-router",
    "smg": "smg",
    "vllm-router": "vllm-router",
    **dict.fromkeys(SETUPS, LLM_D),
}
PLAIN_COST = "cost-plain"  # `cost` with no targets and no admission, so that it only places
OURS_BY_DEFAULT = ("cost", "round-robin")

_SUBCOMMANDS = {"sglang": ["launch"], "smg": ["launch"], "vllm-router": []}
_FLAGS = {
    "sglang": ["--log-level=warn"],
    "smg": ["--log-level=warn", "--backend=vllm", "--disable-tokenizer-autoload"],
    "vllm-router": ["--log-level=warning"],
}
# Default periods that affect routing. A faster clock must not leave a peer with staler facts.
_TIMERS_S = {
    "sglang": {"eviction-interval-secs": 60},
    "smg": {"eviction-interval-secs": 60, "load-monitor-interval": 10, "worker-warmup-secs": 60},
    "vllm-router": {"eviction-interval-secs": 120},
}

_Command = TypeVar("_Command", bound=Callable[..., object])


@dataclass(frozen=True, slots=True)
class Router:
    name: str
    program: Path | None = None  # None for the picker

    @property
    def policy(self) -> str:
        """Its rule, as `picker serve` and `picker simulate` name it."""
        return "cost" if self.name == PLAIN_COST else self.name


def peer_options(command: _Command) -> _Command:
    """One flag for each peer's program."""
    path = click.Path(exists=True, dir_okay=False, executable=True, path_type=Path)
    for program in reversed(dict.fromkeys(PEER_PROGRAMS.values())):
        text = "Its program.  [default: from PATH]"
        if program == LLM_D:
            text = "llm-d's `epp` binary. Needs Linux and `unshare`."
        command = click.option(f"--{program}", type=path, help=text)(command)
    return command


def choose_routers(
    names: Sequence[str],
    given: Mapping[str, Path | None],
    ours: Collection[str] = (*POLICIES, PLAIN_COST),
    ours_by_default: Sequence[str] = OURS_BY_DEFAULT,
) -> list[Router]:
    """With no names: `ours_by_default`, and every peer whose program is at hand."""
    programs = {program: path or _on_path(program) for program, path in given.items()}
    if not names:
        found = [name for name, program in PEER_PROGRAMS.items() if programs[program]]
        names = [*ours_by_default, *found]
    routers = []
    for name in dict.fromkeys(names):
        if name in ours:
            routers.append(Router(name))
        elif name not in PEER_PROGRAMS:
            choices = ", ".join([*ours, *PEER_PROGRAMS])
            raise InputError(f"unknown router {name!r}; choose from {choices}")
        elif program := programs[PEER_PROGRAMS[name]]:
            routers.append(Router(name, program.absolute()))
        else:
            raise InputError(f"{name} needs its program: give --{PEER_PROGRAMS[name]} PATH")
    return routers


def _on_path(program: str) -> Path | None:
    if program == LLM_D:  # its binary is called `epp`, which could be anything
        return None
    found = shutil.which(program)
    return Path(found) if found and not _is_alias(Path(found)) else None


def _is_alias(found: Path) -> bool:
    """sglang-router installs itself under the name `smg` too."""
    if found.name != "smg" or not os.access(found, os.R_OK):
        return False
    with found.open("rb") as script:
        return b"from sglang_router" in script.read(4096)


@contextmanager
def running_router(
    router: Router, pods: Pods, folder: Path, time_scale: float, picker_flags: Sequence[str]
) -> Iterator[str]:
    """Yields the URL that clients call."""
    if router.program is None:
        flags = [*pods.picker_flags, f"--policy={router.policy}", *picker_flags]
        with running_picker(folder, flags) as picker:
            yield picker.url
    elif router.name in SETUPS:
        with running_llm_d(router.program, router.name, pods.endpoints, folder) as (gateway, _):
            yield gateway.url
    else:
        with running_proxy(router, pods.endpoints, folder, time_scale) as (port, _):
            yield f"http://{HOST}:{port}"


@contextmanager
def running_proxy(
    router: Router, endpoints: Sequence[str], folder: Path, time_scale: float = 1.0
) -> Iterator[tuple[int, int]]:
    """Yields its port and its process id."""
    port, metrics_port = free_ports(2)
    command = proxy_command(router, endpoints, port, metrics_port, time_scale)
    with running_program(router.name, command, folder, ready=(port, "/readiness")) as pid:
        yield port, pid


def proxy_command(
    router: Router, endpoints: Sequence[str], port: int, metrics_port: int, time_scale: float
) -> list[str]:
    timers = [
        f"--{flag}={max(1, int(default_s / time_scale))}"
        for flag, default_s in _TIMERS_S[router.name].items()
    ]
    return [
        str(router.program),
        *_SUBCOMMANDS[router.name],
        *(f"--host={HOST}", f"--port={port}"),
        *(f"--prometheus-host={HOST}", f"--prometheus-port={metrics_port}"),
        *("--policy=cache_aware", *_FLAGS[router.name], *timers),
        *("--worker-urls", *(f"http://{endpoint}" for endpoint in endpoints)),
    ]
