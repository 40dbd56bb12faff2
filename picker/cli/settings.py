"""Makes a flag, a `PICKER_*` variable and a config key of each setting, winning in that order."""

import difflib
import os
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec
import yaml
from click.core import ParameterSource

from picker.analysis.calculators import POSITIVE
from picker.cli.durations import seconds
from picker.cli.llm_d import llm_d_options, without_llm_d
from picker.errors import InputError
from picker.files import read_small_file
from picker.server import Settings

_Command = TypeVar("_Command", bound=Callable[..., object])

CONFIG_PATH = "picker.config"

# The headings of --help, and of the tables in docs/reference/settings.md.
SECTIONS = {
    "Config file": "--config",
    "Naming the pods": "--endpoints --endpoints-file --pool-name --pool-namespace --pool-group "
    "--endpoint-selector --endpoint-target-ports --kubeconfig",
    "Reaching the pods": "--pod-api-key-file --pod-ca-file --pod-tls --kv-events-port "
    "--kv-events-replay-port --kv-events-bind --tokenizer",
    "The built-in Envoy": "--listen --workers --replace --api-keys-file --listen-cert-path "
    "--envoy-dir --envoy-memory-mb",
    "Routing": "--policy --ttft-slo --tpot-slo --admission-wait --overload-threshold --split "
    "--max-prefix-tokens --shadow --shadow-upstream",
    "Tenants and priorities": "--isolate-tenants --tenant-header --trust-client-headers "
    "--priorities --queue-budget --queue-size --queue-timeout",
    "Logs and metrics": "--decision-log --decision-log-max-mb --debug-headers --otlp-endpoint "
    "--metrics-port --metrics-max-pods",
    "Prices for the savings metrics": "--gpu --hourly --gpus-per-replica --model-size "
    "--replica-hourly --workload --assumptions",
    "Ports and gateways": "--bind --grpc-port --grpc-health-port --secure-serving --cert-path "
    "--client-ca-file --transport --fallback-list",
    "Replicas": "--peers --peer-port --secret-file",
    "Limits": "--index-memory-mb --max-body-mb --max-buffered-mb --drain-timeout",
    "Replacing llm-d": "--config-file --llm-d-metrics --conformance-headers",
}

_LISTS = ("endpoints", "endpoint_target_ports", "peers", "priorities")
_POOLS = ("endpoints", "endpoints_file", "pool_name", "endpoint_selector")
_PRECEDENCE = (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT)


def read_settings(options: dict[str, Any]) -> Settings:
    """The pool is one setting with several names, so a flag for it hides a variable or a key."""
    source_of = click.get_current_context().get_parameter_source
    given = [name for name in _POOLS if options[name] is not None]
    winner = next((each for each in _PRECEDENCE if each in map(source_of, given)), None)
    hidden = [name for name in given if winner and source_of(name) is not winner]
    return Settings(**without_llm_d(options | dict.fromkeys(hidden)))


def settings_options(command: _Command) -> _Command:
    command = llm_d_options(command)
    for field in reversed(msgspec.structs.fields(Settings)):
        command = _option(field)(command)
    return click.option(
        "--config",
        type=click.Path(path_type=Path),
        metavar="FILE",
        envvar="PICKER_CONFIG",
        is_eager=True,
        expose_value=False,
        callback=_use_config,
        help="A YAML file with flags as keys. Each flag is also a PICKER_* variable.",
    )(command)


def _option(field: msgspec.structs.FieldInfo) -> Callable[[_Command], _Command]:
    kind, meta = typing.get_args(field.type)
    kind = next(iter(typing.get_args(kind)), kind)
    # A boolean comes bare or with a value, as in `--secure-serving=false`.
    form: dict[str, Any] = {"is_flag": False, "flag_value": True} if kind is bool else {}
    if field.name in _LISTS:
        form = {"multiple": True, "callback": lambda _, __, parts: ",".join(parts) or None}
    return click.option(
        f"--{field.name.replace('_', '-')}",
        type=_click_type(kind, meta.extra),
        default=field.default,
        envvar=f"PICKER_{field.name.upper()}",
        metavar=meta.title,
        help=meta.description,
        show_default=bool(field.default),
        **form,
    )


def _click_type(kind: type, limits: dict[str, Any]) -> Any:
    if "choices" in limits:
        return click.Choice(limits["choices"], case_sensitive=False)
    if "duration" in limits:
        return seconds
    if "price" in limits:
        return _dollars
    if kind is int:
        return click.IntRange(**limits)
    return _path if kind is Path else kind


def _path(value: str) -> Path:
    return Path(os.path.expanduser(value))


def _dollars(value: object) -> float:
    return POSITIVE.parse("a price", str(value))


def _use_config(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    options = {option.name: option for option in context.command.params if option.expose_value}
    context.meta[CONFIG_PATH] = path
    context.default_map = {}
    for key, value in _read_pairs(path):
        name = key.strip().lstrip("-").lower().replace("-", "_")
        if name not in options:
            close = difflib.get_close_matches(name, [str(known) for known in options], n=1)
            hint = f"; did you mean {close[0].replace('_', '-')}?" if close else ""
            raise InputError(f"{path}: unknown key {key[:80]!r}{hint}")
        if name in context.default_map:
            raise InputError(f"{path}: {key} is set twice")
        if value is not None:
            try:
                setting = options[name].type.convert(value, None, context)
            except click.BadParameter as error:
                raise InputError(f"{path}: {key}: {error.message}") from None
            context.default_map[name] = [setting] if name in _LISTS else setting


def _read_pairs(path: Path) -> list[tuple[str, str | None]]:
    """Values stay text, as flags are: YAML would read `1:30` as 90 and `010` as 8."""
    try:
        document = yaml.compose(read_small_file(path), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path} is not YAML in UTF-8 or UTF-16") from None
    if document is None:
        return []
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"{path} must hold `key: value` lines")
    return [(_text(path, key) or "", _value(path, key, value)) for key, value in document.value]


def _value(path: Path, key: yaml.Node, node: yaml.Node) -> str | None:
    if key.value == "priorities" and isinstance(node, yaml.MappingNode):
        return ",".join("=".join(_text(path, part) or "" for part in pair) for pair in node.value)
    return _text(path, node)


def _text(path: Path, node: yaml.Node) -> str | None:
    if node.tag.endswith(":null"):
        return None
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise InputError(f"{path}, line {node.start_mark.line + 1}: expected a value or a list")
    return ",".join(item.value for item in items)
