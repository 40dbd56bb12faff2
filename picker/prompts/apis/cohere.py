"""The body of `/cohere/v2/chat`. It is routed by its text, so the conversion can be rough."""

from typing import Any

from picker.prompts.apis.openai import Body
from picker.prompts.apis.prompt import ChatPrompt, Message, Prompt, Tool


class CohereBody(Body):
    messages: list[Message]
    tools: list[Tool] | None = None
    documents: list[Any] | None = None
    max_tokens: int | None = None

    def to_prompt(self) -> Prompt:
        return ChatPrompt(
            api="chat", messages=self.messages, tools=self.tools, documents=self.documents
        )

    def output_limit(self) -> int | None:
        return self.max_tokens

    def text_only_cause(self) -> str | None:
        return "own_format"
