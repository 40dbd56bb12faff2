"""The router's name for a pod is its `ip:port`. Further ranks behind that port add `#rank`."""


def rank_name(address: str, rank: int | None) -> str:
    return f"{address}#{rank}" if rank else address


def address_of(pod: str) -> str:
    return pod.partition("#")[0]
