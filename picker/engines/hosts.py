"""Settles which engines and event sockets belong to each of the pool's ports on one host."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from picker.engines.pod_watcher import PodWatcher
from picker.engines.ranks import engines_behind
from picker.engines.status import EventsFault
from picker.engines.vllm import Claims, Source, plan_sources

_NOT_DIALLED: dict[EventsFault, str] = {
    "off": "sends no KV events, so routing history stands in: see vLLM's --kv-events-config",
    "elsewhere": (
        "publishes KV events elsewhere: give it endpoint tcp://*:5557, or use --kv-events-bind"
    ),
    "shared_port": (
        "shares its KV-event port with another pod on its host, so routing history stands in: "
        "give each its own port (vLLM 0.32 or later), or use --kv-events-bind"
    ),
    "overflow": "its KV-event port is past 65535 once its rank is added: lower --kv-events-port",
}


def arrange_host(members: Sequence[PodWatcher], flag_port: int | None, *, pods_dial: bool) -> None:
    _find_port_ranks(members)
    for member in members:
        if member.answered:
            # The list is the API server's own, where a metrics page can be shared by several.
            shown = member.listed_sources or member.scraper.engines
            member.ranks.set_engines(engines_behind(shown, member.port_rank))
    if not pods_dial:
        _share_out_sockets(members, flag_port)
        return
    for member in members:
        if member.answered:
            # All that we take from its list is where to ask for a replay.
            listed = _own_sources(member) or {}
            member.events.follow({rank: replace(each, port=None) for rank, each in listed.items()})


def _find_port_ranks(members: Sequence[PodWatcher]) -> None:
    """A pod has a port for each rank if the pool says so, or if its ports list the same sockets."""
    with_target_ports = {member.listing.identity for member in members if member.listing.rank}
    twins = defaultdict(list)
    for member in members:
        listed = member.listed_sources or {}
        if member.listing.identity in with_target_ports:
            member.port_rank = member.listing.rank
            continue
        member.port_rank = None
        if len(listed) > 1 and all(source.port for source in listed.values()):
            twins[frozenset(listed.items())].append(member)
    for sources, ports in twins.items():
        if len(ports) == len(sources):
            ports.sort(key=lambda member: int(member.pod.rpartition(":")[2]))
            for member, (engine, _) in zip(ports, sorted(sources), strict=True):
                member.port_rank = engine


def _own_sources(member: PodWatcher) -> dict[int, Source] | None:
    listed, engines = member.listed_sources, member.ranks.engines
    return {engine: listed[engine] for engine in engines} if listed and engines else listed


def _share_out_sockets(members: Sequence[PodWatcher], flag_port: int | None) -> None:
    """Nothing in an event names its pod, so a socket that two could own goes to neither."""
    plans = {member: _plan(member, flag_port) if member.answered else None for member in members}
    claims = Claims(plans.values())
    for member, plan in plans.items():
        if plan is None:
            continue
        # Beside other pods, the port after an unadvertised one could be anyone's.
        can_replay = len(members) == 1 or member.listed_sources is not None
        own = {
            rank: source if can_replay else replace(source, replay_port=None)
            for rank, source in plan.items()
            if source.port is not None and not claims.is_contested(source)
        }
        member.events.follow(own)
        fault = _why_not_dialled(plan, own)
        # Only whether a port is shared has to wait for the host's other pods to answer.
        if claims.complete or fault != "shared_port":
            member.events_fault = fault
            member.complaints.set("events", _NOT_DIALLED[fault] if fault else None)


def _plan(member: PodWatcher, flag_port: int | None) -> dict[int, Source]:
    engines = member.ranks.engines
    # Separate servers on a pod's target ports each call their engine 0.
    ranks = engines if any(engines) else (member.listing.rank,)
    return plan_sources(_own_sources(member), flag_port, ranks)


def _why_not_dialled(plan: dict[int, Source], dialled: dict[int, Source]) -> EventsFault | None:
    if not plan:
        return "off"
    for source in plan.values():
        if source.port is None:
            return "elsewhere" if source.advertised else "overflow"
    return "shared_port" if len(dialled) < len(plan) else None
