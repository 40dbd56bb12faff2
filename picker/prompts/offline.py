"""Parsing of recorded requests, with no pods to ask."""

from picker.prompts.apis import IdPrompt
from picker.prompts.request import ParsedRequest, decode_request
from picker.prompts.tokenizers import (
    LocalTokenizer,
    RenderError,
    RenderLimitError,
    build_tokenizers,
    names_a_folder,
    read_as_text,
    read_folder,
    read_hub,
)


def load_tokenizer(name_or_folder: str) -> LocalTokenizer:
    """The variant that current vLLM runs. It may download, and raises `InputError`."""
    read = read_folder if names_a_folder(name_or_folder) else read_hub
    return build_tokenizers(name_or_folder, read(name_or_folder))[0]


def read_offline(path: str, body: bytes, tokenizer: LocalTokenizer | None) -> ParsedRequest:
    request = decode_request("POST", path, None, body)
    if request.prompt is None:
        return request.facts
    if isinstance(request.prompt, IdPrompt):
        return request.with_tokens("client", request.prompt.ids)
    cause = request.text_only_cause()
    if cause is None and tokenizer is not None:
        try:
            return tokenizer.read(request)
        except RenderLimitError:
            cause = "template_limit"
        except RenderError:
            cause = "template_error"
    cause = cause or ("media" if request.has_media() else "no_tokenizer")
    return read_as_text(request, cause)
