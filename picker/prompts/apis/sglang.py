"""The body of SGLang's own `/generate`. It names no model."""

from typing import Any

from picker.prompts.apis.openai import Body, UnreadableError, pack_ids
from picker.prompts.apis.prompt import IdPrompt, Prompt, TextPrompt


class SglangGenerateBody(Body):
    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    # With any of these, the text is not what the engine computes.
    input_embeds: Any = None
    image_data: Any = None
    video_data: Any = None
    audio_data: Any = None
    session_params: Any = None

    def count_prompts(self) -> int:
        batch = self.input_ids or self.text
        is_batch = isinstance(batch, list) and batch and isinstance(batch[0], str | list)
        return len(batch) if batch and is_batch else 1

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
