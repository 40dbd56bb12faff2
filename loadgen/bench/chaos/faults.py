"""Each fault does its harm, lets it last, and returns once it has put things right."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from subprocess import TimeoutExpired

import aiohttp

from loadgen.bench.chaos.stack import Pod, Replica, Stack
from loadgen.bench.chaos.traffic import Door, Envoy, Traffic
from loadgen.stack import http_status, picking_pids, throttled

# Our Envoy goes on without the picker until its next health check has passed.
REJOINED_WITHIN_S = 2.0

# A Service goes on sending for a moment after a replica is told to stop.
_ROUTE_LAG_S = 0.3
_DRAIN_S = 60
_ENVOY_NOTICED_S = 10
_POLL_S = 0.02
_BURST_GAP_S = 0.1
_EJECTION_POLL_S = 0.1  # Under the shortest ejection.
_LATE_EJECTION_S = 0.5  # One that follows a probe comes a little after its cause.


@dataclass(slots=True)
class Harm:
    """What one fault did. Moments are monotonic."""

    fault: str
    began_s: float
    ended_s: float = 0.0
    target: str = "all pods"
    dead_s: float = 0.0  # When the killed process was gone.
    killed_pod: str | None = None
    killed_picker: Door | None = None
    cut_door: Door | None = None  # Its open requests needed the killed process.
    bypassed_door: Door | None = None  # Its Envoy went on without the picker.
    throttled_door: Door | None = None
    erring_pod: str | None = None  # Its streams held errors.
    full_pod: str | None = None
    wrong_ejections: set[str] = field(default_factory=set)


@dataclass(slots=True)
class Scene:
    stack: Stack
    traffic: Traffic
    session: aiohttp.ClientSession
    turn: int  # Each time that a fault comes round, it has the next target.
    lasts_s: float
    harm: Harm

    def pod(self) -> Pod:
        number = self.turn % len(self.stack.pods)
        self.harm.target = f"pod {number}"
        return self.stack.pods[number]

    def replica(self, envoy: Envoy | None = None) -> Replica:
        replicas = [each for each in self.stack.replicas if envoy in (None, each.door.envoy)]
        replica = replicas[self.turn % len(replicas)]
        self.harm.target = replica.door.envoy
        return replica

    async def tell(self, pod: Pod, path: str, **body: object) -> bool:
        async with self.session.post(f"http://{pod.endpoint}{path}", json=body) as response:
            return bool((await response.json()).get("success"))

    @asynccontextmanager
    async def expecting_no_ejection(self) -> AsyncIterator[None]:
        async def watch() -> None:
            while True:
                self.harm.wrong_ejections |= await self.stack.ejections(self.session)
                await asyncio.sleep(_EJECTION_POLL_S)

        async with asyncio.TaskGroup() as group:
            watching = group.create_task(watch())
            yield
            await asyncio.sleep(_LATE_EJECTION_S)
            watching.cancel()


async def _kill_pod(scene: Scene) -> None:
    pod = scene.pod()
    pod.kill()
    scene.harm.killed_pod, scene.harm.dead_s = pod.endpoint, time.monotonic()
    await asyncio.sleep(scene.lasts_s)
    await _revive(pod)


async def _restart_pod(scene: Scene) -> None:
    """Within its process, and so fast that no scrape need fail."""
    pod = scene.pod()
    await scene.tell(pod, "/simulated/restart")
    while await asyncio.to_thread(http_status, pod.port, "/health") != 200:
        if pod.process.poll() is not None:
            break
    scene.harm.killed_pod, scene.harm.dead_s = pod.endpoint, time.monotonic()


async def _stall_pod(scene: Scene) -> None:
    async with scene.pod().stalled():
        await asyncio.sleep(scene.lasts_s)


async def _empty_cache(path: str, scene: Scene) -> None:
    async with scene.traffic.paused():  # As in vLLM, a cache that is in use cannot be emptied.
        pod, deadline_s = scene.pod(), time.monotonic() + _DRAIN_S
        while not await scene.tell(pod, path) and time.monotonic() < deadline_s:
            await asyncio.sleep(_POLL_S)


async def _switch(switch: str, to: str, scene: Scene, *, everywhere: bool = False) -> None:
    pods = scene.stack.pods if everywhere else [scene.pod()]
    for pod in pods:
        await scene.tell(pod, "/simulated/faults", **{switch: to})
    await asyncio.sleep(scene.lasts_s)
    for pod in pods:
        await scene.tell(pod, "/simulated/faults", **{switch: "ok"})


async def _err_in_streams(scene: Scene) -> None:
    scene.harm.erring_pod = scene.pod().endpoint
    await _switch("streams", "error", scene)


async def _fill_pod(scene: Scene) -> None:
    scene.harm.full_pod = scene.pod().endpoint
    async with scene.expecting_no_ejection():
        await _switch("queue", "full", scene)


async def _send_bad_requests(scene: Scene) -> None:
    until_s = time.monotonic() + scene.lasts_s
    async with scene.expecting_no_ejection():
        while time.monotonic() < until_s:
            for replica in scene.stack.replicas:
                await scene.traffic.draw_errors(scene.session, replica.door)
            await asyncio.sleep(_BURST_GAP_S)


async def _kill_replica(scene: Scene) -> None:
    replica, harm = scene.replica(), scene.harm
    if replica.door.envoy == "sidecar":
        harm.bypassed_door = replica.door
    else:
        harm.cut_door, replica.door.open = replica.door, False
    replica.kill()
    harm.killed_picker, harm.dead_s = replica.door, time.monotonic()
    await asyncio.sleep(scene.lasts_s)
    await _revive(replica)
    replica.door.open = True


async def _restart_replica(scene: Scene) -> None:
    replica = scene.replica()
    replica.process.terminate()
    await asyncio.sleep(_ROUTE_LAG_S)
    replica.door.open = False
    with suppress(TimeoutExpired):
        await asyncio.to_thread(replica.process.wait, _DRAIN_S)
    replica.kill()
    await _revive(replica)
    if replica.door.envoy == "sidecar":  # In a cluster it would be a new one.
        await asyncio.sleep(REJOINED_WITHIN_S)
    replica.door.open = True


async def _stall_replica(scene: Scene) -> None:
    """Only the picker: its Envoy runs on, and goes on getting requests."""
    replica = scene.replica()
    if replica.door.envoy != "gateway":
        scene.harm.bypassed_door = replica.door
    async with replica.stalled():
        await asyncio.sleep(scene.lasts_s)


async def _throttle_replica(scene: Scene) -> None:
    replica = scene.replica()
    scene.harm.throttled_door = replica.door
    if replica.door.envoy != "gateway":
        scene.harm.bypassed_door = replica.door
    with throttled(picking_pids(replica.process.pid)[0]):
        await asyncio.sleep(scene.lasts_s)


async def _kill_envoy(scene: Scene) -> None:
    replica = scene.replica("child")
    replica.door.open = False
    replica.kill_envoy()
    scene.harm.cut_door, scene.harm.dead_s = replica.door, time.monotonic()
    while time.monotonic() < scene.harm.dead_s + _ENVOY_NOTICED_S:
        if await asyncio.to_thread(http_status, replica.slot.metrics, "/readyz") != 200:
            break
        await asyncio.sleep(_POLL_S)
    await asyncio.to_thread(replica.wait_until_ready)
    replica.door.open = True


async def _revive(child: Pod | Replica) -> None:
    child.start()
    await asyncio.to_thread(child.wait_until_ready)


FAULTS: dict[str, Callable[[Scene], Awaitable[None]]] = {
    "kill-pod": _kill_pod,
    "restart-pod": _restart_pod,
    "stall-pod": _stall_pod,
    "reset-cache": partial(_empty_cache, "/reset_prefix_cache"),
    "forget-cache": partial(_empty_cache, "/simulated/forget"),
    "cut-events": partial(_switch, "events", "cut"),
    "drop-events": partial(_switch, "events", "drop"),
    "lose-events": partial(_switch, "events", "lose"),
    "corrupt-events": partial(_switch, "events", "corrupt"),
    "hang-scrape": partial(_switch, "metrics", "hang"),
    "hang-all-scrapes": partial(_switch, "metrics", "hang", everywhere=True),
    "garble-scrape": partial(_switch, "metrics", "garble"),
    "stream-errors": _err_in_streams,
    "full-pod": _fill_pod,
    "bad-client": _send_bad_requests,
    "kill-replica": _kill_replica,
    "restart-replica": _restart_replica,
    "stall-replica": _stall_replica,
    "slow-picker": _throttle_replica,
    "kill-envoy": _kill_envoy,
}
