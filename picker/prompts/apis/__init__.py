from picker.prompts.apis.anthropic import MessagesBody
from picker.prompts.tokenizers.conversation import Turn, to_definition, to_turn, without_developer
from picker.prompts.apis.media import (
    digest,
    item_digest,
    split_at_marks,
    weighted,
    with_marks,
    without_media_data,
)
from picker.prompts.apis.openai import Body, ChatBody, CompletionBody, UnreadableError, pack_ids
from picker.prompts.apis.prompt import (
    ChatPrompt,
    IdPrompt,
    Message,
    Prompt,
    TextPrompt,
    part_text,
    parts_of,
)
from picker.prompts.apis.responses import ResponsesBody
