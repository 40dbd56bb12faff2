"""The GPUs behind each of the router's pods."""

from collections import Counter
from collections.abc import Collection, Mapping

from picker.core import address_of
from picker.discovery import PoolMember


def gpus_by_rank(
    pods: Collection[str], members: Mapping[str, PoolMember]
) -> dict[str, tuple[str | None, float | None]]:
    """The type and the count, where known. The ranks behind one port share that port's GPUs."""
    ranks = Counter(map(address_of, pods))
    return {
        pod: (member.gpu, member.gpus and member.gpus / ranks[address_of(pod)])
        for pod in pods
        if (member := members.get(address_of(pod))) and (member.gpu or member.gpus)
    }
