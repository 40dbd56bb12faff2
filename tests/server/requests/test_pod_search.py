"""Which pods take a salt."""

import asyncio

from picker.core.facts import PodAdded, PodRemoved
from picker.server.requests import pod_search as _search
from picker.server.requests.catalog import ModelCatalog
from picker.server.requests.pod_search import PodSearch
from tests.support.routing import router_with


class Calls:
    async def unsalted_paths(self, pod):
        return frozenset(["/v1/messages"] if pod.name == "old" else [])


async def test_salt_takers_are_reused_only_for_the_same_path_and_pool(monkeypatch):
    monkeypatch.setattr(_search, "_TAKERS_KEPT_S", 3600)
    router = router_with("new", "old")
    search = PodSearch(router, ModelCatalog(), Calls())

    async def takers(path):
        await search.salt_takers("other", path)
        await asyncio.sleep(0)  # For the pods that it did not wait for.
        return await search.salt_takers("other", path)

    assert await takers("/v1/embeddings") == ("new", "old")
    first = await takers("/v1/messages")
    assert first == ("new",)
    assert await takers("/v1/messages") is first
    router.observe(PodRemoved("new"), 0)
    assert await takers("/v1/messages") == ()
    router.observe(PodAdded("newer"), 0)
    assert await takers("/v1/messages") == ("newer",)
