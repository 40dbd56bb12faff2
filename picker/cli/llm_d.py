"""What llm-d's charts pass to its picker, so that ours can take its place."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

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


class _Discovery(msgspec.Struct, rename="camel"):
    socket_port: int | None = None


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
        help="llm-d's EndpointPickerConfig. Its other flags are accepted too.",
    )(command)


def without_llm_d(options: dict[str, Any]) -> dict[str, Any]:
    """Our own settings, with what llm-d's config adds to them. Says once what it does with each."""
    options = dict(options)
    given = [name for name in (*_SWITCHES, *_VALUES) if options.pop(name.replace("-", "_"))]
    ignored = [f"--{n} ({_CONSEQUENCES[n]})" if n in _CONSEQUENCES else f"--{n}" for n in given]
    honoured = []
    path, text = options.pop("config_file"), options.pop("config_text")
    if path and text:
        raise InputError("give --config-file or --config-text, not both")
    if path or text:
        config, sections = _parse(
            read_small_file(path) if path else text, str(path or "--config-text")
        )
        for plugin in config.plugins or ():
            found = _settings_of(plugin)
            if any(options[name] for name in _rivals(found)):
                found = {}
            options |= found
            honoured += [f"{plugin.type} as --{name.replace('_', '-')}" for name in found]
            ignored += [] if found else [plugin.type]
        ignored += sections
    if honoured or ignored:
        _log.warning(
            "llm-d settings honoured: %s. Ignored, as one cost rule replaces its plugins: %s",
            ", ".join(honoured) or "none",
            ", ".join(dict.fromkeys(ignored)) or "none",
        )
    return options


def _settings_of(plugin: _Plugin) -> dict[str, Any]:
    """Only how to reach the pods carries over."""
    parameters = plugin.parameters or _Parameters()
    if plugin.type == "metrics-data-source" and parameters.scheme == "https":
        if parameters.ca_cert_path and not parameters.insecure_skip_verify:
            return {"pod_ca_file": Path(parameters.ca_cert_path)}
        return {"pod_tls": True}
    events = parameters.kv_events_config or _Events()
    if events.zmq_endpoint and not events.discover_pods:
        return {"kv_events_bind": events.zmq_endpoint}
    if events.pod_discovery_config and events.pod_discovery_config.socket_port:
        return {"kv_events_port": events.pod_discovery_config.socket_port}
    return {}


def _rivals(found: dict[str, Any]) -> list[str]:
    """Our own settings that, if given, override the ones found in llm-d's config."""
    groups = (["kv_events_bind", "kv_events_port"], ["pod_tls", "pod_ca_file"])
    return [name for group in groups if found.keys() & group for name in group]


def _parse(content: str | bytes, source: str) -> tuple[_Config, list[str]]:
    """The config, and the names of its other sections."""
    try:
        document = yaml.safe_load(content)
        config = msgspec.convert(document, _Config, strict=False)
        if config.kind != "EndpointPickerConfig":
            raise ValueError(f"its kind is {config.kind[:80]!r}")
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(
            f"{source} is not an EndpointPickerConfig ({error}); our own settings go in --config"
        ) from None
    known = ("apiVersion", "kind", "metadata", "plugins")
    return config, [str(name) for name in document if name not in known]
