"""Cordoning, and standing in for llm-d's picker."""

from tests.support.background import endpoints, in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.envoy import connection_manager, gateway_config, running_envoy
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until

LLM_D_CONFIG = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins: [{type: queue-scorer}, {type: prefix-cache-scorer, parameters: {blockSize: 64}}]
schedulingProfiles: [{name: default, plugins: [{pluginRef: queue-scorer, weight: 2}]}]
"""


def test_a_cordoned_pod_gets_no_new_traffic_and_comes_back_warm(tmp_path, tokenizer):
    pods, pool, body = [pod(), pod()], tmp_path / "pool.txt", chat(words("cordon"))
    with in_background(*pods):

        def cordon(endpoint):
            lines = (f"{p.endpoint} {'cordoned' * (p.endpoint == endpoint)}\n" for p in pods)
            pool.write_text("".join(lines))

        cordon(None)
        with PickerProcess(tmp_path, "--endpoints-file", pool, "--tokenizer", tokenizer) as picker:
            other_body = chat(words("kept"))
            home = routed(picker, CHAT, body)[1]["endpoint"]
            send(int(home.rpartition(":")[2]), CHAT, other_body).read()
            cordon(home)
            wait_until(lambda: picker.metric("picker_pod_cordoned", endpoint=home))
            assert home not in {routed(picker, CHAT, body)[1]["endpoint"] for _ in range(3)}

            cordon(None)
            wait_until(lambda: not picker.metric("picker_pod_cordoned"))
            _, record = routed(picker, CHAT, other_body)

    assert (record["endpoint"], record["reason"]) == (home, "cache")


def test_a_dead_pod_is_ejected_until_it_is_back(tmp_path, tokenizer):
    pods, body = [pod(), pod()], chat(words("dead"))
    with (
        in_background(*pods) as run,
        PickerProcess(tmp_path, "--endpoints", endpoints(pods), "--tokenizer", tokenizer) as picker,
    ):
        home = routed(picker, CHAT, body)[1]["endpoint"]
        dead = next(each for each in pods if each.endpoint == home)
        run(dead.stop())
        wait_until(lambda: picker.metric("picker_pod_unreachable", endpoint=home))
        assert [send(picker.port, CHAT, body).status for _ in range(5)] == [200] * 5

        run(dead.start())
        wait_until(lambda: not picker.metric("picker_pod_unreachable"))
        assert routed(picker, CHAT, body)[1]["pool_size"] == 2


def test_llm_ds_flags_metrics_and_test_headers(tmp_path):
    pods = [pod(), pod()]
    (tmp_path / "plugins.yaml").write_text(LLM_D_CONFIG)
    flags = ["--config-file", tmp_path / "plugins.yaml", "--zap-encoder", "json", "--v=4"]
    flags += ["--ha-enable-leader-election", "--tracing=false", "--metrics-endpoint-auth=false"]
    flags += ["--llm-d-metrics", "--conformance-headers"]
    with (
        in_background(*pods),
        PickerProcess(tmp_path, "--endpoints", endpoints(pods), *flags, listen=False) as picker,
    ):
        config = gateway_config(picker.grpc_port)
        connection_manager(config)["http_filters"][0]["typed_config"]["response_attributes"] = [
            "upstream.address"
        ]
        with running_envoy(config) as port:
            for each in (*pods, *pods[::-1]):
                selection = {"test-epp-endpoint-selection": f"192.0.2.1, {each.endpoint}"}
                answer = send(port, "/v1/models", headers=selection)
                assert answer.headers["x-conformance-test-served-endpoint"] == each.endpoint

        assert picker.metric("llm_d_epp_ready_endpoints") == 2
        assert (
            'llm_d_epp_request_running{fairness_id="default-flow",model_name="simulated"'
            in (picker.admin("/metrics")[1])
        )
        assert (
            picker.output().count(
                "queue-scorer, prefix-cache-scorer (blockSize), schedulingProfiles"
            )
            == 1
        )
