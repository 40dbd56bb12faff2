"""The fields of a chat's `/tokenize` body that every engine spells alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec


def template_fields(
    tools: Sequence[object] | None, template_arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """What the chat template gets beside the messages, in OpenAI's shape."""
    fields: dict[str, Any] = {}
    if tools is not None:
        fields["tools"] = [{"type": "function", **msgspec.to_builtins(tool)} for tool in tools]
    if template_arguments:
        fields["chat_template_kwargs"] = template_arguments
    return fields
