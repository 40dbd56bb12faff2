"""What llm-d's charts pass to its picker, so that ours can take its place."""

import logging
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import click
import msgspec
import yaml

from picker.errors import InputError
from picker.files import read_small_file

_Command = TypeVar("_Command", bound=Callable[..., object])
_log = logging.getLogger(__name__)


# Each is accepted and has no effect.
_SWITCHES = """allow-experimental-plugins disable-endpoint-subset-filter emit-endpoint-scores
    enable-cert-reload enable-grpc-stream-metrics enable-pprof ha-enable-leader-election
    health-checking metrics-endpoint-auth tracing zap-devel""".split()  # noqa: SIM905
_VALUES = """cache-info-metric grpc-max-recv-msg-size grpc-max-send-msg-size
    kv-cache-usage-percentage-metric lora-info-metric metrics-cert-dir metrics-client-ca-file
    metrics-staleness-threshold refresh-metrics-interval refresh-prometheus-metrics-interval
    tls-cipher-suites tls-min-version total-queued-requests-metric total-running-requests-metric v
    zap-encoder zap-log-level zap-stacktrace-level zap-time-encoding""".split()  # noqa: SIM905

_CONSEQUENCES = {
    "ha-enable-leader-election": "every replica is active",
    "metrics-endpoint-auth": "metrics are open to all who reach their port",
    "metrics-client-ca-file": "metrics are open to all who reach their port",
    "metrics-cert-dir": "metrics are served without TLS",
    "tracing": "give --otlp-endpoint",
    "tls-min-version": "TLS 1.2 and 1.3 are served",
}


# Our own settings that, if one is given, override all that llm-d's config says of the group.
_GROUPS = (("kv_events_bind", "kv_events_port"), ("pod_tls", "pod_ca_file"))
_EVENTS = "kvEventsConfig"
_DISCOVERY = f"{_EVENTS}.podDiscoveryConfig"
_MAX_NAMED = 200  # Of one plugin's parameters, as YAML's aliases can make them endless.
_MAX_DEPTH = 5


class _Carried(NamedTuple):
    """One of our settings, as a plugin's parameters give it."""

    name: str
    value: object
    parameters: tuple[str, ...]  # Those that it accounts for. The first names it.


class _Discovery(msgspec.Struct, rename="camel"):
    # For llm-d, zero or less is no port.
    socket_port: Annotated[int, msgspec.Meta(le=65535)] | None = None
    replay_socket_port: Annotated[int, msgspec.Meta(le=65535)] | None = None


class _Events(msgspec.Struct, rename="camel"):
    zmq_endpoint: str | None = None
    discover_pods: bool | None = None
    pod_discovery_config: _Discovery | None = None


class _Parameters(msgspec.Struct, rename="camel"):
    kv_events_config: _Events | None = None
    scheme: str | None = None
    insecure_skip_verify: bool | None = None
    ca_cert_path: str | None = None


class _Plugin(msgspec.Struct):
    type: str
    parameters: _Parameters | None = None


class _Config(msgspec.Struct):
    kind: str
    plugins: list[_Plugin] | None = None


def llm_d_options(command: _Command) -> _Command:
    switch: dict[str, Any] = {"type": bool, "is_flag": False, "flag_value": True, "default": None}
    for name in (*_SWITCHES, *_VALUES):
        flags = [f"--{name}", *(["-v"] if name == "v" else [])]
        command = click.option(*flags, hidden=True, **(switch if name in _SWITCHES else {}))(
            command
        )
    command = click.option("--config-text", hidden=True, envvar="PICKER_CONFIG_TEXT")(command)
    return click.option(
        "--config-file",
        type=click.Path(path_type=Path),
        metavar="FILE",
        envvar="PICKER_CONFIG_FILE",
        help="llm-d's EndpointPickerConfig, also taken inline by --config-text.",
    )(command)


def without_llm_d(options: dict[str, Any]) -> dict[str, Any]:
    """Our own settings, with what llm-d's config adds to them. Says once what it does with each."""
    options = dict(options)
    values = {name: options.pop(name.replace("-", "_")) for name in (*_SWITCHES, *_VALUES)}
    ignored = [
        f"--{name} ({_CONSEQUENCES[name]})" if value and name in _CONSEQUENCES else f"--{name}"
        for name, value in values.items()
        if value is not None
    ]
    honoured = []
    path, text = options.pop("config_file"), options.pop("config_text")
    if path and text:
        raise InputError("give --config-file or --config-text, not both")
    if path or text:
        config, document = _parse(
            read_small_file(path) if path else text, str(path or "--config-text")
        )
        as_written = document.get("plugins") or ()
        for plugin, written in zip(config.plugins or (), as_written, strict=True):
            carried = [each for each in _settings_of(plugin) if not _is_set(each.name, options)]
            for name, value, parameters in carried:
                options[name] = value
                honoured.append(f"{parameters[0]} as --{name.replace('_', '-')}")
            used = {parameter for each in carried for parameter in each.parameters}
            named = islice(_paths(written.get("parameters") or {}), _MAX_NAMED)
            rest = ", ".join(each for each in named if each not in used)
            if rest or not carried:
                ignored.append(f"{plugin.type} ({rest})" if rest else plugin.type)
        known = ("apiVersion", "kind", "metadata", "plugins")
        ignored += [str(name) for name in document if name not in known]
    if honoured or ignored:
        _log.warning(
            "llm-d settings honoured: %s. Ignored, as one cost rule replaces its plugins: %s",
            ", ".join(honoured) or "none",
            ", ".join(dict.fromkeys(ignored)) or "none",
        )
    return options


def _settings_of(plugin: _Plugin) -> Iterator[_Carried]:
    """Only how to reach the pods carries over."""
    parameters = plugin.parameters or _Parameters()
    if plugin.type == "metrics-data-source" and parameters.scheme == "https":
        tls = ("scheme", "insecureSkipVerify")
        if parameters.ca_cert_path and not parameters.insecure_skip_verify:
            yield _Carried("pod_ca_file", Path(parameters.ca_cert_path), ("caCertPath", *tls))
        else:
            # With no CA we check no certificate, even where the config asks for that.
            yield _Carried("pod_tls", True, tls if parameters.insecure_skip_verify else tls[:1])
    events = parameters.kv_events_config or _Events()
    ports, who_dials = events.pod_discovery_config or _Discovery(), f"{_EVENTS}.discoverPods"
    if events.zmq_endpoint and not events.discover_pods:
        yield _Carried("kv_events_bind", events.zmq_endpoint, (f"{_EVENTS}.zmqEndpoint", who_dials))
    elif (port := ports.socket_port or 0) > 0:
        yield _Carried("kv_events_port", port, (f"{_DISCOVERY}.socketPort", who_dials))
    if (port := ports.replay_socket_port or 0) > 0:
        yield _Carried("kv_events_replay_port", port, (f"{_DISCOVERY}.replaySocketPort",))


def _is_set(name: str, options: dict[str, Any]) -> bool:
    group = next((group for group in _GROUPS if name in group), (name,))
    return any(options[each] for each in group)


def _paths(section: dict[Any, Any], within: tuple[str, ...] = ()) -> Iterator[str]:
    """The dotted name of each setting in a section."""
    for key, value in section.items():
        path = (*within, str(key))
        if isinstance(value, dict) and value and len(path) < _MAX_DEPTH:
            yield from _paths(value, path)
        else:
            yield ".".join(path)


def _parse(content: str | bytes, source: str) -> tuple[_Config, dict[Any, Any]]:
    """The parts of the config that we read, and all of it as written."""
    try:
        document = yaml.safe_load(content)
        config = msgspec.convert(document, _Config, strict=False)
        if config.kind != "EndpointPickerConfig":
            raise ValueError(f"its kind is {config.kind[:80]!r}")
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(
            f"{source} is not an EndpointPickerConfig ({error}); our own settings go in --config"
        ) from None
    return config, document
