"""The bodies of the APIs that pods serve, each converted to one `Prompt` (prompt.py).

To add an API, subclass `Body` and list its route in `_BODIES` in ../request.py.
"""

from picker.prompts.apis.anthropic import MessagesBody
from picker.prompts.apis.cohere import CohereBody
from picker.prompts.apis.demand import PLAIN, Demand
from picker.prompts.apis.generate import GenerateBody
from picker.prompts.apis.media import (
    digest,
    item_digest,
    split_at_marks,
    weighted,
    with_marks,
    without_media_data,
)
from picker.prompts.apis.openai import (
    Body,
    ChatBatchBody,
    ChatBody,
    CompletionBody,
    UnreadableError,
    pack_ids,
)
from picker.prompts.apis.prompt import (
    Api,
    ChatPrompt,
    IdPrompt,
    Message,
    Part,
    Prompt,
    TextPrompt,
    Tool,
    ToolCall,
    part_text,
    parts_of,
)
from picker.prompts.apis.responses import ResponsesBody
from picker.prompts.apis.sglang import SglangGenerateBody
