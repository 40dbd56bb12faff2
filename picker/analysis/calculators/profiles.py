"""Pod profiles: what one engine step costs. The built-in ones are estimates, not measurements."""

from codecs import BOM_UTF8
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, TypeAlias

import msgspec
import yaml

from picker.errors import InputError
from picker.files import read_small_file

_Seconds: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1000)]
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1 << 40)]


@dataclass(frozen=True, slots=True)
class Profile:
    step_s: Annotated[float, msgspec.Meta(ge=1e-6, le=1000)]
    token_s: _Seconds
    prefill_context_s: _Seconds  # per prefill token and token before it
    decode_context_s: _Seconds  # per token of context that a decoding request reads
    cache_tokens: _Count = 400_000
    step_tokens: _Count = 8192
    max_sequences: _Count = 256
    overhead_s: _Seconds = 0.0  # added to each request outside the engine: network, tokenising
    transfer_token_s: _Seconds = 8e-6  # to move one token's KV cache from another pod

    def prefill_work_s(self, prompt_tokens: int, cached_tokens: int) -> float:
        """GPU time without the fixed cost of a step, which an idle fleet pays too."""
        context = (prompt_tokens + cached_tokens) / 2
        return (prompt_tokens - cached_tokens) * (self.token_s + self.prefill_context_s * context)

    def decode_work_s(self, prompt_tokens: int, output_tokens: int) -> float:
        context = prompt_tokens + output_tokens / 2
        return (output_tokens - 1) * (self.token_s + self.decode_context_s * context)


DEFAULT_PROFILE = "70b-4xh100"
PROFILES = {
    "70b-4xh100": Profile(16e-3, 85e-6, 1.4e-9, 30e-9),
    "8b-1xh100": Profile(7e-3, 27e-6, 1.2e-9, 48e-9, transfer_token_s=5e-6),
}


def read_profile(path: Path) -> Profile:
    """A YAML or JSON file with the fields of `Profile`."""
    text = read_small_file(path).removeprefix(BOM_UTF8)
    try:
        values = yaml.safe_load(text)
        known = [field.name for field in fields(Profile)]
        for name in values if isinstance(values, dict) else ():
            if name not in known:
                raise InputError(
                    f"{path}: unknown profile key {name!r}; choose from {', '.join(known)}"
                )
        # YAML takes 85e-6 for a string, hence the lax conversion.
        return msgspec.convert(values, Profile, strict=False)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a profile: {error}") from None
