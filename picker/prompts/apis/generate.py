"""The body of vLLM's `/inference/v1/generate`, whose prompt is token ids."""

from typing import Any

from msgspec import Struct, field

from picker.prompts.apis.demand import Demand, samples_for
from picker.prompts.apis.openai import Body, UnreadableError, pack_ids
from picker.prompts.apis.prompt import IdPrompt, Prompt


class _Sampling(Struct):
    n: int | None = None
    max_tokens: int | None = None
    prompt_logprobs: Any = None
    prompt_logprob_token_ids: Any = None
    skip_reading_prefix_cache: bool | None = None


class GenerateBody(Body):
    token_ids: list[Any] | None = None
    sampling_params: _Sampling = field(default_factory=_Sampling)
    features: Any = None
    content_parts: Any = None

    def to_prompt(self) -> Prompt:
        if self.features or self.content_parts:
            # The ids hold only placeholders, which are the same for every image.
            raise UnreadableError("media")
        if not self.token_ids:
            raise UnreadableError("no_prompt")
        return IdPrompt(pack_ids(self.token_ids))

    def output_limit(self) -> int | None:
        return self.sampling_params.max_tokens

    def demand(self) -> Demand:
        sampling = self.sampling_params
        skips = sampling.skip_reading_prefix_cache
        if skips is None:
            skips = (sampling.prompt_logprobs, sampling.prompt_logprob_token_ids) != (None, None)
        return Demand(samples=samples_for(sampling.n), skips_cache=skips)
