"""Flags, variables and config files; and one line for each mistake."""

import socket
import sys
from pathlib import Path

import click
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from picker.cli.program import main, picker
from picker.cli.settings import read_settings, settings_options
from picker.errors import InputError
from picker.server.secrets import load_secret
from picker.server.settings import Settings


@click.command()
@settings_options
def read(**options):
    return read_settings(options)


def settings(*flags):
    return read.main(list(map(str, flags)), standalone_mode=False)


@pytest.fixture(autouse=True)
def _usual_transport(monkeypatch):
    monkeypatch.delenv("PICKER_TRANSPORT", raising=False)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["picker", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run


def test_flags_win_then_variables_then_the_file(tmp_path, monkeypatch):
    config = tmp_path / "picker.yaml"
    config.write_text(
        "policy: random\noverload-threshold: 010\nmax_prefix_tokens: 3\nsecure-serving: no\n"
        "endpoints: [10.0.0.1:80, '[::1]:80']\ntokenizer: null\ndrain-timeout: 1m60s\n"
    )
    monkeypatch.setenv("PICKER_POLICY", "round-robin")
    monkeypatch.setenv("PICKER_MAX_PREFIX_TOKENS", "4")

    assert settings("--config", config, "--policy", "Prefix-Hash") == Settings(
        policy="prefix-hash",
        max_prefix_tokens=4,
        overload_threshold=10,
        secure_serving=False,
        endpoints="10.0.0.1:80,[::1]:80",
        drain_timeout=120,
    )


def test_a_pool_flag_hides_another_kind_of_pool_and_can_repeat(monkeypatch):
    monkeypatch.setenv("PICKER_ENDPOINTS_FILE", "~/pool")

    assert settings().endpoints_file == Path.home() / "pool"
    assert settings("--endpoints=a:1", "--endpoints=b:2") == Settings(endpoints="a:1,b:2")


def test_a_boolean_comes_bare_or_with_a_value():
    assert settings() == Settings()
    assert settings("--shadow", "--secure-serving=false") == Settings(
        shadow=True, secure_serving=False
    )


def test_ports_are_private_unless_the_pool_is_on_kubernetes():
    assert Settings().bind_host == "127.0.0.1"
    assert Settings(pool_name="a").bind_host in ("::", "0.0.0.0")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("polcy: cost", "did you mean policy"),
        ("overload-threshold: -1", "overload-threshold: -1 is not in the range"),
        ("policy: cost\npolicy: random", "set twice"),
        ("policy: [", "line 1"),
        ("- policy", "key: value"),
        ("policy: {a: b}", "line 1"),
        ("priorities: {batch: }", "'batch=' is not like"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, text, cause):
    (tmp_path / "c").write_text(text)
    with pytest.raises(InputError, match=cause):
        settings("--config", tmp_path / "c")


_YAML_PIECES = ["policy", "listen", "kind", ": ", "\n", "- ", "[", "]", "1", "&a ", "*a", "!", "é"]


@given(
    text=st.lists(st.sampled_from(_YAML_PIECES)), flag=st.sampled_from(["config", "config-file"])
)
def test_any_config_is_read_or_refused_plainly(tmp_path_factory, text, flag):
    path = tmp_path_factory.mktemp("config") / "c"
    path.write_text("".join(text))
    try:
        result = settings(f"--{flag}", path)
    except InputError as error:
        result = error
    assert isinstance(result, Settings) or str(result)


@pytest.mark.parametrize(
    ("events", "flags", "expected"),
    [
        ({"zmqEndpoint": "tcp://*:5557"}, [], {"kv_events_bind": "tcp://*:5557"}),
        ({"podDiscoveryConfig": {"socketPort": 5556}}, [], {"kv_events_port": 5556}),
        (
            {"podDiscoveryConfig": {"socketPort": 5556, "replaySocketPort": 5559}},
            ["--kv-events-port=1"],
            {"kv_events_port": 1, "kv_events_replay_port": 5559},
        ),
        (
            {"podDiscoveryConfig": {"replaySocketPort": 5559}},
            ["--kv-events-replay-port=2"],
            {"kv_events_replay_port": 2},
        ),
        ({"podDiscoveryConfig": {"socketPort": 0, "replaySocketPort": -1}}, [], {}),
        ({"zmqEndpoint": "tcp://*:5557"}, ["--kv-events-port=1"], {"kv_events_port": 1}),
    ],
)
def test_llm_ds_config_says_where_events_are(events, flags, expected):
    plugin = {"type": "precise-prefix-cache-producer", "parameters": {"kvEventsConfig": events}}
    text = yaml.safe_dump({"kind": "EndpointPickerConfig", "plugins": [plugin]})

    assert settings("--config-text", text, *flags) == Settings(**expected)


LLM_D_CONFIG = """
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins:
- type: queue-scorer
- type: precise-prefix-cache-producer
  parameters:
    speculativeIndexing: true
    kvEventsConfig:
      discoverPods: true
      topicFilter: kv@
      podDiscoveryConfig: {socketPort: 5556, replaySocketPort: 5559, podNamespace: other}
- type: metrics-data-source
  parameters: {scheme: https, insecureSkipVerify: false, path: /stats}
"""


def test_each_of_llm_ds_settings_is_named_as_honoured_or_ignored(caplog):
    settings("--config-text", LLM_D_CONFIG, "--enable-cert-reload=false")

    honoured, ignored = caplog.messages[0].split("Ignored")
    assert "replaySocketPort as --kv-events-replay-port" in honoured
    assert ignored.partition(": ")[2] == (
        "--enable-cert-reload, queue-scorer, precise-prefix-cache-producer (speculativeIndexing, "
        "kvEventsConfig.topicFilter, kvEventsConfig.podDiscoveryConfig.podNamespace), "
        "metrics-data-source (insecureSkipVerify, path), featureGates"
    )


def test_an_impossible_port_in_llm_ds_config_is_named():
    with pytest.raises(InputError, match=r"65535.*replaySocketPort"):
        settings("--config-text", LLM_D_CONFIG.replace("5559", "70000"))


def test_parameters_that_hold_themselves_are_named_within_bounds(caplog):
    loop = ", ".join(f"k{number}: *a" for number in range(50))
    plugins = f"[{{type: t, parameters: &a {{{loop}}}}}]"
    settings("--config-text", f"kind: EndpointPickerConfig\nplugins: {plugins}")

    assert len(caplog.messages[0]) < 10_000


POOL = ["--endpoints", "127.0.0.1:1"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "a command is needed"),
        (["serve"], "no pool given"),
        (["serve", "--endpoints", "nonsense"], "is not ip:port"),
        (["serve", *POOL, "--pool-name", "a"], "give one pool"),
        (["serve", *POOL, "--policy", "best"], "round-robin"),
        (["serve", *POOL, "--listen", "8080"], "--listen '8080' is not host:port"),
        (["serve", *POOL, "--listen", "127.0.0.1:9090"], "cannot share port 9090"),
        (["serve", *POOL, "--drain-timeout", "soon"], "such as 30"),
        (["envoy-config", "--shadow"], "needs --endpoints"),
        (["envoy-config", "--shadow", "--shadow-upstream", "vllm"], "is not one host:port"),
        (["explain", "/nonexistent", "a"], "does not exist"),
    ],
)
def test_wrong_usage_exits_2_with_one_line(run, arguments, cause):
    status, out, err = run(*arguments)

    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_a_taken_port_names_its_flag(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = run("serve", *POOL, "--grpc-port", taken.getsockname()[1])

    assert status == 2
    assert "--grpc-port: cannot listen" in err


@pytest.mark.parametrize("command", picker.list_commands(None))
def test_every_help_exits_0(run, command):
    status, out, _ = run(command, "--help")

    assert (status, out[:6]) == (0, "Usage:")


def test_the_secret_is_made_once_privately_and_never_in_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    log = tmp_path / "log"

    assert load_secret(None, log) == load_secret(None, log)
    assert (tmp_path / "picker" / "secret").stat().st_mode & 0o077 == 0
    with pytest.raises(InputError, match="inside the log folder"):
        load_secret(log / "secret", log)
