"""A model's config.json, read so that a key which changes the cache cannot go unnoticed.

New architectures bring new keys. `ModelConfig` remembers which keys the sizing rules have read,
and `refuse_unread` refuses a model if another key's name says that it bears on the cache.
A new kind of layer whose keys have harmless names can still slip through.
"""

import json
import re
from collections.abc import Collection
from typing import Any, Final

from picker.analysis.calculators.numbers import COUNT, COUNT_OR_NONE
from picker.errors import InputError

_MAX_LAYERS: Final = 10_000
_TEXT_SECTIONS: Final = ("thinker_config", "text_config", "llm_config", "language_config")
_INHERITED: Final = ("model_type", "architectures", "dtype", "torch_dtype", "quantization_config")

_BEARS_ON_CACHE: Final = re.compile(
    "window|slid|swa_|chunk|(?<!q)kv|key_value|cache|head_dim|head_size|latent|index|spars|compress"
    "|mamba|ssm|state_size|conv|linear|lightning|hybrid|recurr|retention|loop|ut_steps|use_cla$"
    "|cross_|encoder_decoder|(layer|block|attn|attention|mixer)_(type|config|layer|pattern)"
    "|full_att|local_|global_|per_layer|layer_group|sink(?!horn)|^ple_"
)
# Names that match the above, and are about something else.
_HARMLESS: Final = re.compile(
    "token_index|ignore_index|^use_cache$|^cache_implementation$|^max_window_layers$"
    "|^chunk_size_feed_forward$|^decoder_sparse_step$|_per_layer_input$|^activation_|sink_bias$"
    "|moe|mlp|mtp|expert|router|rope_(?!head)|vision|visual|audio|image|video|^mm_"
    "|dropout|norm|multiplier"
)

# A config may leave out what its class in transformers takes by default.
_GEMMA: Final = {
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
}
_DEFAULTS: Final[dict[str, dict[str, int]]] = {
    "gemma": {"head_dim": 256},
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "gemma4": {"head_dim": 256, "global_head_dim": 512, "sliding_window": 512},
    "llama": {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "gpt_oss": {"head_dim": 64, "sliding_window": 128},
    **{name: {"head_dim": 128} for name in ("llama4", "minimax_m2", "nemotron_h", "qwen3")},
    **{name: {"head_dim": 256} for name in ("qwen3_next", "qwen3_5", "qwen3_5_moe")},
}


def unknown_cache(feature: str) -> InputError:
    return InputError(
        f"no KV size is known for a model with {feature}; "
        "measure its peak KV and give --peak-kv, or give --log alone"
    )


class ModelConfig:
    """The keys of a language model, or of one section within them."""

    def __init__(self, values: dict[str, Any]) -> None:
        # The text part of a multimodal model has the same rules as the model by itself.
        self.model_type = str(values.get("model_type") or "").removesuffix("_text")
        defaults = _DEFAULTS.get(self.model_type, {})
        self._values: dict[str, Any] = defaults | values
        # A null turns a window off, but heads always have a size.
        self._values["head_dim"] = values.get("head_dim") or defaults.get("head_dim")
        self._read: set[str] = set()

    def get(self, *keys: str) -> Any:
        """The value of the first of these keys that has one. They are names for one thing."""
        self._read.update(keys)
        return next((self._values[k] for k in keys if self._values.get(k) is not None), None)

    def optional(self, *keys: str) -> int | None:
        """A count, where 0 also means that there is none."""
        self._read.update(keys)
        for key in keys:
            if self._values.get(key):
                return int(COUNT_OR_NONE.parse(key, str(self._values[key]))) or None
        return None

    def count(self, *keys: str) -> int:
        if (value := self.get(*keys)) is None:
            raise InputError(f"no {keys[0]}; is this a language model's whole config.json?")
        return int(COUNT.parse(keys[0], str(value)))

    def layer_count(self) -> int:
        layers = self.count("num_hidden_layers", "n_layer", "num_layers")
        if layers > _MAX_LAYERS:
            raise InputError(f"num_hidden_layers is over {_MAX_LAYERS:,}")
        return layers

    def listed(self, *keys: str) -> list[Any]:
        """A list, or a pattern of one letter a layer. Empty if there is none."""
        value = self.get(*keys) or []
        if not isinstance(value, list | str) or len(value) > _MAX_LAYERS:
            raise InputError(f"{keys[0]} must be a list of at most {_MAX_LAYERS:,} layers")
        return list(value)

    def by_layer(self, *keys: str) -> list[Any]:
        """A list with an entry for each layer. Entries past the last are for draft layers."""
        entries, layers = self.listed(*keys), self.layer_count()
        if 0 < len(entries) < layers:
            raise InputError(f"{keys[0]} lists {len(entries)} of the {layers} layers")
        return entries[:layers]

    def section(self, *keys: str) -> "ModelConfig":
        return as_config(keys[0], self.get(*keys) or {})

    def ignore(self, *prefixes: str) -> None:
        """Marks keys that the model's rule knows not to change the cache."""
        self._read.update(key for key in self._values if key.startswith(prefixes))

    def require_type(self, model_types: Collection[str], key: str) -> None:
        """Refuses `key` in other models, which may use the same name for another layout."""
        if self.model_type and self.model_type not in model_types:
            raise unknown_cache(f"{key} and the model_type {self.model_type[:40]!r}")

    def refuse_unread(self) -> None:
        for key, value in self._values.items():
            unread = value and key not in self._read
            if unread and _BEARS_ON_CACHE.search(key) and not _HARMLESS.search(key):
                raise unknown_cache(f"the key {key[:40]!r}")


def as_config(name: str, value: object) -> ModelConfig:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a JSON object")
    return ModelConfig(value)


def read_config(config_json: bytes, quantization_json: bytes | None = None) -> ModelConfig:
    """The language model in a config.json. Older ModelOpt checkpoints have the second file."""
    values = _parse(config_json)
    for key in _TEXT_SECTIONS:
        if isinstance(inner := values.get(key), dict):
            values = inner | {name: inner.get(name) or values.get(name) for name in _INHERITED}
    if quantization_json and not values.get("quantization_config"):
        try:
            values["quantization_config"] = _parse(quantization_json)
        except InputError as error:
            raise InputError(f"hf_quant_config.json: {error}") from None
    return ModelConfig(values)


def _parse(content: bytes) -> dict[str, Any]:
    try:
        values = json.loads(content)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: not JSON ({error.msg})") from None
    except (ValueError, RecursionError):
        raise InputError("not JSON") from None
    if not isinstance(values, dict):
        raise InputError("not a model's config.json: expected one JSON object")
    return values
