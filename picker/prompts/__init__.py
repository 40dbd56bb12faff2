"""From a request body to the tokens that a pod will see."""

from picker.prompts.offline import load_tokenizer, read_offline
from picker.prompts.parsed_request import ParsedRequest
from picker.prompts.reader import PromptReader
from picker.prompts.request import parse_request
from picker.prompts.tokenizers import (
    Answer,
    Model,
    PodError,
    PodTokenizer,
    Proof,
    RefusedError,
    RenderError,
    build_probes,
)
