"""Pod profiles: what one engine step costs."""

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
    # Estimates. They prefill 1.3 to 1.6 times slower than the BF16 profiles below.
    "70b-4xh100": Profile(16e-3, 85e-6, 1.4e-9, 30e-9),
    "8b-1xh100": Profile(7e-3, 27e-6, 1.2e-9, 48e-9, transfer_token_s=5e-6),
    # Fitted to NVIDIA's kernel timings of vLLM 0.24.0 on H100 SXM, in ai-dynamo/aiconfigurator at
    # 095f58a. The KV cache is BF16 in all four. Its size is assumed: FP8 weights leave more room.
    "70b-4xh100-bf16": Profile(14.8e-3, 69e-6, 1.0e-9, 28e-9),
    # The kernels sum to 41 µs a token; 45 matches that repository's timings of whole servers.
    "70b-4xh100-fp8": Profile(11.2e-3, 45e-6, 1.0e-9, 28e-9, cache_tokens=650_000),
    "8b-1xh100-bf16": Profile(6.2e-3, 22e-6, 0.8e-9, 44e-9, transfer_token_s=5e-6),
    "8b-1xh100-fp8": Profile(
        4.6e-3, 14e-6, 0.8e-9, 44e-9, cache_tokens=450_000, transfer_token_s=5e-6
    ),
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
