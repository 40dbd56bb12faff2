"""The config file changes while the picker runs."""

import asyncio
import re
import signal
import socket
import threading

import pytest

from picker.discovery import host_names
from picker.server.config import ConfigFile, LiveConfig
from picker.server.membership import Membership
from picker.server.settings import Settings
from picker.tasks import supervise
from tests.support.background import endpoints, in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.http import routed
from tests.support.picker_process import PickerProcess
from tests.support.waiting import until, wait_until


def test_a_reload_switches_the_policy_and_a_bad_file_changes_nothing(tmp_path, tokenizer):
    pods, config, body = [pod(), pod()], tmp_path / "picker.yaml", chat(words("reload"))
    with in_background(*pods):
        config.write_text(f"endpoints: {endpoints(pods)}\noverload-threshold: 9\n")
        flags = ["--config", config, "--tokenizer", tokenizer, "--overload-threshold", 7]
        with PickerProcess(tmp_path, *flags) as picker:

            def in_force():
                return re.search(r'config_info{hash="(\w+)"', picker.admin("/metrics")[1])[1]

            def served():
                records = [routed(picker, CHAT, body)[1] for _ in range(4)]
                return {r["policy"] for r in records}, len({r["endpoint"] for r in records})

            def write(text, said):
                config.write_text(text)
                wait_until(lambda: said in picker.output())

            first = in_force()
            assert served() == ({"cost"}, 1)

            write(f"endpoints: {endpoints(pods)}\npolicy: round-robin\n", "changed policy\n")
            second = in_force()
            assert served() == ({"round-robin"}, 2)
            assert first != second in picker.admin("/status")[1]

            write("polcy: cost\n", "unknown key 'polcy'; did you mean policy?")
            write("endpoints: nowhere\npolicy: cost\n", "nowhere")
            write(f"endpoints: {'a' * 64}.invalid:80\n", "a" * 64)
            write("", "no pool given")
            assert (in_force(), picker.metric("picker_config_stale")) == (second, 1)
            assert served() == ({"round-robin"}, 2)

            text = f"endpoints: {pods[1].endpoint}\nmax-body-mb: 1\n"
            write(text, "only a restart can change max-body-mb")
            wait_until(lambda: picker.metric("picker_pods") == 1)
            assert routed(picker, CHAT, body)[1]["endpoint"] == pods[1].endpoint

            config.write_text(f"endpoints: {pods[1].endpoint}\n")
            wait_until(lambda: not picker.metric("picker_config_stale"))

            reloads = picker.output().count("config reloaded")
            picker.process.send_signal(signal.SIGHUP)
            wait_until(lambda: picker.output().count("config reloaded") > reloads)


class Reloading:
    """A config file that holds only endpoints, and a resolver whose names each answer once."""

    def __init__(self, path):
        path.write_text("127.0.0.1:1")
        self.path, self.names, self.threads, self.pools = path, {}, [], []
        self.config = LiveConfig(self.read(), ConfigFile(path, self.read))

    def read(self):
        return Settings(endpoints=self.path.read_text())

    def resolve(self, name, *_, **__):
        self.threads.append(threading.current_thread())
        if name not in self.names:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (self.names.pop(name), 0))]


@pytest.fixture
async def reloading(tmp_path, monkeypatch):
    rig = Reloading(tmp_path / "endpoints")
    monkeypatch.setattr(socket, "getaddrinfo", rig.resolve)
    monkeypatch.setattr(host_names, "LOOK_UP_S", 0.05)
    membership = Membership(rig.config.settings)
    await membership.start(lambda pool: rig.pools.append(list(pool)))
    rig.config.on_endpoints = membership.follow
    watcher = supervise(rig.config.watch)
    yield rig
    watcher.cancel()
    await asyncio.wait([watcher])
    await membership.close()


async def test_a_reloaded_name_is_taken_up_once_it_resolves_off_the_event_loop(reloading):
    reloading.path.write_text("pod.invalid:3")
    await until(lambda: reloading.threads)
    assert reloading.pools == [["127.0.0.1:1"]]

    reloading.names["pod.invalid"] = "127.0.0.3"
    await until(lambda: len(reloading.pools) > 1)
    assert reloading.pools == [["127.0.0.1:1"], ["127.0.0.3:3"]]
    assert threading.current_thread() not in reloading.threads


async def test_a_reload_that_faults_shows_as_stale_and_is_tried_again(reloading):
    config = reloading.config
    follow, config.on_endpoints = config.on_endpoints, lambda _: 1 / 0
    reloading.path.write_text("127.0.0.1:2")
    await until(lambda: config.error)
    assert config.settings.endpoints == "127.0.0.1:1"

    config.on_endpoints = follow
    await until(lambda: not config.error)
    await until(lambda: reloading.pools[-1] == ["127.0.0.1:2"])
