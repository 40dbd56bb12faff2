"""The body of SGLang's own `/generate`. It names no model."""

from typing import Any

from picker.prompts.apis.demand import Demand, samples_for
from picker.prompts.apis.openai import Body, UnreadableError, pack_ids
from picker.prompts.apis.prompt import IdPrompt, Prompt, TextPrompt


class SglangGenerateBody(Body):
    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    sampling_params: Any = None
    return_logprob: Any = None
    logprob_start_len: Any = None
    # With any of these, the text is not what the engine computes.
    input_embeds: Any = None
    image_data: Any = None
    video_data: Any = None
    audio_data: Any = None
    session_params: Any = None

    def output_limit(self) -> int | None:
        return self._sampling("max_new_tokens")

    def demand(self) -> Demand:
        batch = self.input_ids or self.text
        is_batch = isinstance(batch, list) and batch and isinstance(batch[0], str | list)
        return Demand(
            prompts=len(batch) if batch and is_batch else 1,
            samples=samples_for(self._sampling("n")),
            # It computes the prompt again from the first token whose log-probability is wanted.
            skips_cache=bool(self.return_logprob) and self.logprob_start_len not in (None, -1),
        )

    def _sampling(self, name: str) -> int | None:
        value = self.sampling_params.get(name) if isinstance(self.sampling_params, dict) else None
        return value if type(value) is int else None

    def to_prompt(self) -> Prompt:
        if self.image_data or self.video_data or self.audio_data:
            raise UnreadableError("media")
        if self.input_embeds or self.session_params:
            raise UnreadableError("no_prompt")
        # A batch goes to one pod, so its first prompt stands for it.
        if ids := self.input_ids:
            return IdPrompt(pack_ids(ids[0] if isinstance(ids[0], list) else ids))
        if not self.text:
            raise UnreadableError("other_route")  # Other servers' routes end in this word too.
        return TextPrompt(self.text if isinstance(self.text, str) else self.text[0])
