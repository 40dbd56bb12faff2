"""A pod's 404 for a model that it listed has its models read again at once."""

from types import SimpleNamespace

import pytest

from picker.core.facts import ModelsListed, ServedModel
from picker.prompts.request import ParsedRequest
from picker.server.health.ejection import Ejector
from picker.server.health.lag import LoopLag
from tests.support.protocol import extproc as proxy
from tests.support.protocol.requests import Log, no_answer, play, prompt, routing_for
from tests.support.routing import router_with

POD = "10.0.0.1:8000"


@pytest.mark.parametrize(
    ("model", "status", "reads"),
    [("lora", 404, [POD]), ("base", 404, [POD]), ("made up", 404, []), ("lora", 400, [])],
)
async def test_only_a_404_for_a_listed_model_causes_a_read(model, status, reads):
    router, looked_at = router_with(POD), []
    router.observe(ModelsListed(POD, (ServedModel("base"), ServedModel("lora", None, "base"))), 0)

    async def read(*_):
        return ParsedRequest(model=model)

    ejector = Ejector(router, no_answer, LoopLag(), looked_at.append)
    reader = SimpleNamespace(read=read)
    routing = routing_for(router, Log())
    routing.ejector, routing.reader = ejector, reader

    await play(routing, [proxy.post(), prompt(0), proxy.response(status, end=True)])

    assert (looked_at, ejector.ejected) == (reads, frozenset())
