"""Simulated pods in this process, and `picker serve` behind a gateway as child processes."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from ipaddress import IPv4Address
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from loadgen.client import PATHS
from loadgen.pod import PodSettings, SimulatedPod, write_tokenizer
from loadgen.stack import HOST, ReplicaSlots, running_behind_gateway, scratch_folder
from picker.errors import InputError

# Each pod has an address of its own, as in a cluster. Linux gives loopback all of 127.0.0.0/8.
_FIRST_HOST = IPv4Address("127.1.0.1")
_AT_ONCE = 8
_PROBED_WITHIN_S = 300
_POLL_S = 0.5
_POLL_S_A_POD = 0.002  # A large pool's status page is slow to read.


@dataclass(frozen=True, slots=True)
class Deployment:
    session: aiohttp.ClientSession
    pods: list[SimulatedPod]
    pid: int  # The picker's.
    url: str  # The gateway's.
    admin_url: str

    async def send(self, bodies: Iterable[bytes]) -> None:
        await self.send_to((self.url, body) for body in bodies)

    async def send_to(self, requests: Iterable[tuple[str, bytes]]) -> None:
        """Sends each chat to the server beside it, a few at a time, and reads the answers."""
        waiting, headers = iter(requests), {"content-type": "application/json"}

        async def client() -> None:
            for url, body in waiting:
                async with self.session.post(url + PATHS["chat"], data=body, headers=headers) as r:
                    answer = await r.text()
                if r.status != 200:
                    raise InputError(f"a request failed with HTTP {r.status}: {answer[:160]}")

        await asyncio.gather(*(client() for _ in range(_AT_ONCE)))

    async def metrics_page(self) -> str:
        async with self.session.get(f"{self.admin_url}/metrics") as response:
            return await response.text()

    async def tokenised_share(self) -> float:
        """The share of its requests that the picker tokenised itself."""
        sources = Counter[str]()
        for family in text_string_to_metric_families(await self.metrics_page()):
            if family.name == "picker_token_source":
                sources.update({each.labels["source"]: int(each.value) for each in family.samples})
            elif family.name == "picker_decisions":
                sources["all"] = sum(int(each.value) for each in family.samples)
        return sources["local"] / max(1, sources["all"])

    async def wait_until_probed(self) -> None:
        """Until the picker hears every pod's events, and has checked every pod's tokenizer."""
        deadline_s = time.monotonic() + _PROBED_WITHIN_S
        while time.monotonic() < deadline_s:
            async with self.session.get(f"{self.admin_url}/status.json") as response:
                pods = (await response.json())["pods"]
            if sum(bool(p["tokens"]) and p["events"] != "none" for p in pods) == len(self.pods):
                return
            await asyncio.sleep(_POLL_S + _POLL_S_A_POD * len(self.pods))
        raise InputError(f"the picker did not probe {len(self.pods)} pods in {_PROBED_WITHIN_S} s")


@asynccontextmanager
async def deployed(
    session: aiohttp.ClientSession, count: int, settings: PodSettings
) -> AsyncIterator[Deployment]:
    async with AsyncExitStack() as running:
        folder = running.enter_context(scratch_folder())
        pods = []
        for number in range(count):
            pod = SimulatedPod(replace(settings, host=str(_FIRST_HOST + number)))
            pods.append(await running.enter_async_context(pod))
        slots = ReplicaSlots(folder, 1, _picker_flags(folder, pods), linked=False)
        # On a thread, as the pods must answer meanwhile.
        starting = running_behind_gateway(slots, folder)
        gateway, (pid,) = await asyncio.to_thread(running.enter_context, starting)
        admin_url = f"http://{HOST}:{slots.slots[0].metrics}"
        deployment = Deployment(session, pods, pid, gateway.url, admin_url)
        await deployment.wait_until_probed()
        yield deployment


def _picker_flags(folder: Path, pods: list[SimulatedPod]) -> list[str]:
    listing = folder / "pods.txt"
    listing.write_text("".join(f"{pod.endpoint}\n" for pod in pods))
    tokenizer = write_tokenizer(folder / "tokenizer", pods[0].settings.tokenizer)
    return [f"--endpoints-file={listing}", f"--tokenizer={tokenizer}"]
