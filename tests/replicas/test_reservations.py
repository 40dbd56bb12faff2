"""A peer counts as much work for a request as the replica that sent it."""

from types import SimpleNamespace

import msgspec

from picker.core.scoring.selector import Request
from picker.replicas.messages import Picked
from picker.replicas.reservations import Announcer, PeerReservations
from tests.support.routing import router_with, tokens

POD = "10.0.0.1:8000"


def test_every_sequence_of_a_request_counts_on_a_peer_too():
    sender, peer, frames = router_with(POD), router_with(POD), []
    sender.listener = Announcer([SimpleNamespace(takes_keys=True, send=frames.append)])
    sender.route(Request(sender.prompt(tokens(640)), sequences=8, other_tokens=5000), 0)
    PeerReservations(peer).picked(msgspec.msgpack.decode(frames[0][5:], type=Picked))

    here, there = (each.preview(Request(), 0).chosen.inputs for each in (sender, peer))
    assert there.context_tokens == here.context_tokens > 5000
    assert there.in_flight == here.in_flight
