"""What one engine step costs. The built-in constants are estimates, not GPU measurements."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Profile:
    step_s: float
    token_s: float
    prefill_context_s: float  # per prefill token and token before it
    decode_context_s: float  # per token of context that a decoding request reads
    cache_tokens: int = 400_000
    step_tokens: int = 8192
    max_sequences: int = 256


DEFAULT_PROFILE = "70b-4xh100"
PROFILES = {
    "70b-4xh100": Profile(16e-3, 85e-6, 1.4e-9, 30e-9),
    "8b-1xh100": Profile(7e-3, 27e-6, 1.2e-9, 48e-9),
}
