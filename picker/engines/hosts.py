"""The rules for which ranks and event sockets belong to each of the pool's ports on one host."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from picker.engines.engine import Source, Sources
from picker.engines.pod_watcher import PodWatcher
from picker.engines.ranks import ranks_behind
from picker.engines.status import EventsFault


def arrange_host(
    watchers: Sequence[PodWatcher],
    flag_port: int | None,
    replay_port: int | None,
    *,
    pods_dial: bool,
) -> None:
    _find_port_ranks(watchers)
    answered = [watcher for watcher in watchers if watcher.answered]
    for watcher in answered:
        # The list is the API server's own, where a metrics page can be shared by several.
        shown = watcher.listed_sources or watcher.scraped_ranks
        watcher.ranks.set_dp_ranks(ranks_behind(shown, watcher.port_rank))
    if not pods_dial:
        _share_out_sockets(watchers, flag_port, replay_port)
        return
    for watcher in answered:
        # All that we take from its list is where to ask for a replay.
        listed = _own_sources(watcher) or {}
        if replay_port and len(watchers) == 1:  # Beside other pods, it could be anyone's.
            unlisted = dict.fromkeys(watcher.ranks.dp_ranks or (0,), Source(None, None))
            listed = _replaying_at(replay_port, listed or unlisted)
        watcher.events.follow({rank: replace(each, port=None) for rank, each in listed.items()})


def _find_port_ranks(watchers: Sequence[PodWatcher]) -> None:
    """A pod has a port for each rank if the pool says so, or if its ports list the same sockets."""
    with_target_ports = {watcher.listing.identity for watcher in watchers if watcher.listing.rank}
    twins = defaultdict(list)
    for watcher in watchers:
        listed = watcher.listed_sources or {}
        if watcher.listing.identity in with_target_ports:
            watcher.port_rank = watcher.listing.rank
            continue
        watcher.port_rank = None
        if len(listed) > 1 and all(source.port for source in listed.values()):
            twins[frozenset(listed.items())].append(watcher)
    for sources, ports in twins.items():
        if len(ports) == len(sources):
            ports.sort(key=lambda watcher: int(watcher.pod.rpartition(":")[2]))
            for watcher, (dp_rank, _) in zip(ports, sorted(sources), strict=True):
                watcher.port_rank = dp_rank


def _own_sources(watcher: PodWatcher) -> Sources | None:
    listed, dp_ranks = watcher.listed_sources, watcher.ranks.dp_ranks
    return {each: listed[each] for each in dp_ranks} if listed and dp_ranks else listed


def _share_out_sockets(
    watchers: Sequence[PodWatcher], flag_port: int | None, replay_port: int | None
) -> None:
    """Nothing in an event names its pod, so a socket that two could own goes to neither."""
    plans = {
        watcher: _plan(watcher, flag_port) if watcher.answered else None for watcher in watchers
    }
    all_answered = None not in plans.values()
    claims = Counter(
        claim
        for plan in plans.values()
        for claim in {(source.port, source.advertised) for source in (plan or {}).values()}
    )

    def is_contested(port: int, advertised: bool) -> bool:
        """Whether the socket may be another pod's. An advertised port beats a guessed one."""
        if advertised:
            return claims[port, True] > 1
        return not all_answered or claims[port, True] + claims[port, False] > 1

    for watcher, plan in plans.items():
        if plan is None:
            continue
        # Beside other pods, the port after an unadvertised one could be anyone's.
        can_replay = len(watchers) == 1 or watcher.listed_sources is not None
        own = {
            rank: source if can_replay else replace(source, replay_port=None)
            for rank, source in plan.items()
            if source.port is not None and not is_contested(source.port, source.advertised)
        }
        watcher.events.follow(_replaying_at(replay_port, own) if replay_port else own)
        fault = _why_not_dialled(plan, own)
        # Only whether a port is shared has to wait for the host's other pods to answer.
        if all_answered or fault != "shared_port":
            watcher.set_events_fault(fault)


def _plan(watcher: PodWatcher, flag_port: int | None) -> Sources:
    dp_ranks = watcher.ranks.dp_ranks
    # Separate servers on a pod's target ports each call their rank 0.
    ranks = dp_ranks if any(dp_ranks) else (watcher.listing.rank,)
    return watcher.engine.plan_sources(_own_sources(watcher), flag_port, ranks)


def _replaying_at(first_port: int, sources: Sources) -> Sources:
    """The sources with `--kv-events-replay-port`, to which each rank is added."""
    return {
        rank: replace(each, replay_port=first_port + rank if first_port + rank < 65536 else None)
        for rank, each in sources.items()
    }


def _why_not_dialled(plan: Sources, dialled: Sources) -> EventsFault | None:
    if not plan:
        return "off"
    for source in plan.values():
        if source.port is None:
            return "elsewhere" if source.advertised else "overflow"
    return "shared_port" if len(dialled) < len(plan) else None
