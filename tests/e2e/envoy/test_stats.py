"""The Envoy that we start keeps few stats, chosen by name."""

import aiohttp
import yaml

from picker.envoy import EnvoyAdmin, private_folder, render_envoy_config
from picker.server.settings import Settings
from tests.support.envoy import running_envoy
from tests.support.picker_process import free_ports


async def test_envoy_keeps_the_stats_that_are_read_and_no_others():
    (picker_port,) = free_ports(1)
    settings = Settings(grpc_port=picker_port).for_envoy()
    config = yaml.safe_load(render_envoy_config(settings, ("127.0.0.1", 1)))
    with private_folder() as folder:
        admin = EnvoyAdmin(folder)
        with running_envoy(config | admin.config()):
            async with (
                aiohttp.ClientSession(connector=aiohttp.UnixConnector(admin.path)) as session,
                session.get("http://envoy/stats") as response,
            ):
                page = await response.text()
            assert await admin.open_answers() == 0

    assert {line.partition(":")[0] for line in page.splitlines()} == {
        "cluster.picker.upstream_cx_total",
        "http.clients.downstream_cx_tx_bytes_buffered",
        "http.clients.downstream_rq_active",
        "listener_manager.workers_started",
    }
