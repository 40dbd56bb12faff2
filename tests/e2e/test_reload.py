"""The config file changes while the picker runs."""

import re

from tests.support.background import endpoints, in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.http import routed
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until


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
            write("", "no pool given")
            assert (in_force(), picker.metric("picker_config_stale")) == (second, 1)
            assert served() == ({"round-robin"}, 2)

            text = f"endpoints: {pods[1].endpoint}\nmax-body-mb: 1\n"
            write(text, "only a restart can change max-body-mb")
            wait_until(lambda: picker.metric("picker_pods") == 1)
            assert routed(picker, CHAT, body)[1]["endpoint"] == pods[1].endpoint

            config.write_text(f"endpoints: {pods[1].endpoint}\n")
            wait_until(lambda: not picker.metric("picker_config_stale"))
