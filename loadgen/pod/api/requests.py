"""Reading a request as vLLM does, and refusing it in vLLM's words."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Annotated, Any

import msgspec

from loadgen.pod.api.chat import Json
from loadgen.pod.engine import Adapters, Sampling
from loadgen.pod.settings import PodSettings
from loadgen.vocabulary import TURN_END, load_vocabulary

DEFAULT_OUTPUT_TOKENS = 16
MAX_PROMPTS = 1024
RANK_HEADER = "x-data-parallel-rank"
# A request that sets this in `vllm_xargs` fails in the engine of any pod.
ERROR_ARGUMENT = "simulated_error"
_MAX_CHARACTERS_PER_TOKEN = 64
_FIRST_TURNS_KEPT = 16

_Limit = Annotated[int, msgspec.Meta(ge=1)] | None
_TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
_ERROR_TYPES = {
    400: "BadRequestError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    503: "Service Unavailable",
}


class RefusalError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        self.status = status
        kind = _ERROR_TYPES.get(status, "InternalServerError")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


class AdapterChange(msgspec.Struct):
    lora_name: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class Options(msgspec.Struct):
    """The fields that mean the same in every API."""

    model: str | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None
    max_output_tokens: _Limit = None
    cache_salt: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    prompt_logprobs: int | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_PROMPTS)] | None = None
    vllm_xargs: Json | None = None
    kv_transfer_params: Json | None = None

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_output_tokens or self.max_tokens


@contextmanager
def refusing_malformed() -> Iterator[None]:
    """Bodies are read as plain dictionaries, so a wrong shape shows as one of these errors."""
    try:
        yield
    except KeyError as error:
        raise RefusalError(400, f"Field required: {error}") from None
    except (TypeError, ValueError, AttributeError, RecursionError, msgspec.DecodeError) as error:
        raise RefusalError(400, f"Malformed request: {error}") from None


def read_body(data: bytes, settings: PodSettings, adapters: Adapters) -> tuple[Json, Options]:
    with refusing_malformed():
        body = msgspec.json.decode(data, type=Json)
        options = msgspec.convert(body, Options)
    if options.model and options.model != settings.model and options.model not in adapters.ids:
        message = f"The model `{options.model}` does not exist. Valid aliases: {settings.model}."
        raise RefusalError(404, message, "model")
    return body, options


def read_prompts(given: Any, settings: PodSettings, *, special_tokens: bool) -> list[Sequence[int]]:
    """A string, token ids, or a list of either."""
    several = isinstance(given, list) and given and not isinstance(given[0], int)
    if several and len(given) > MAX_PROMPTS:
        raise ValueError(f"more than {MAX_PROMPTS} prompts")
    return [
        tokenize(prompt, settings, special_tokens=special_tokens)
        if isinstance(prompt, str)
        else msgspec.convert(prompt, _TokenIds)
        for prompt in (given if several else [given])
    ]


def tokenize(text: str, settings: PodSettings, *, special_tokens: bool) -> Sequence[int]:
    # Tokenising tens of megabytes only to refuse them would stall every pod in the process.
    if len(text) > settings.max_model_len * _MAX_CHARACTERS_PER_TOKEN:
        raise _too_long(settings, f"at least {settings.max_model_len + 1} input tokens")
    vocabulary = load_vocabulary(settings.tokenizer)
    cut = text.find(TURN_END)
    # Tokens never span a special one, so where a turn ends with that, it can be tokenised alone.
    if special_tokens or cut < 0 or len(vocabulary.encode(TURN_END)) != 1:
        return vocabulary.encode(text, special_tokens=special_tokens)
    return _first_turn(text[:cut], settings.tokenizer) + array("I", vocabulary.encode(text[cut:]))


@lru_cache(maxsize=_FIRST_TURNS_KEPT)
def _first_turn(text: str, tokenizer: str | None) -> "array[int]":
    """The token ids of a chat's first turn: most often a system prompt that many requests share."""
    return array("I", load_vocabulary(tokenizer).encode(text))


def sampling_for(
    prompt_tokens: int, options: Options, settings: PodSettings, adapters: Adapters
) -> Sampling:
    if not prompt_tokens:
        raise RefusalError(400, "The decoder prompt cannot be empty", "prompt")
    room = settings.max_model_len - prompt_tokens
    if room < (options.output_limit or 1):
        wanted = f"and you requested {options.output_limit or 1} output tokens"
        raise _too_long(settings, f"{prompt_tokens} input tokens, {wanted}")
    adapter_id = adapters.ids.get(options.model or "")
    transfer = options.kv_transfer_params or {}
    return Sampling(
        output_tokens=options.output_limit or min(room, DEFAULT_OUTPUT_TOKENS),
        streamed=bool(options.stream),
        adapter=None if adapter_id is None else options.model,
        adapter_id=adapter_id,
        salt=options.cache_salt,
        reads_cache=options.prompt_logprobs is None,
        reports_hits=(options.vllm_xargs or {}).get("kv_cache_report_mode") == "full",
        fails=bool((options.vllm_xargs or {}).get(ERROR_ARGUMENT)),
        hands_over=bool(transfer.get("do_remote_decode")),
        prefilled_elsewhere=bool(transfer.get("do_remote_prefill")),
    )


def _too_long(settings: PodSettings, contents: str) -> RefusalError:
    message = (
        f"This model's maximum context length is {settings.max_model_len} tokens. However, your "
        f"prompt contains {contents}. Please reduce the length of the input prompt."
    )
    return RefusalError(400, message, "input_tokens")
