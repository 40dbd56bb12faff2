"""The child process for two jobs that may never end: a download, and a new template's trial.

Run as a module: the job's name is the argument, and its input and result are JSON on the pipes.
"""

import resource
import signal
import sys
from contextlib import suppress
from typing import Final

import msgspec
from msgspec.structs import replace

from picker.errors import InputError
from picker.prompts.apis import ChatPrompt, Message
from picker.prompts.tokenizers.files import TokenizerFiles, read_hub
from picker.prompts.tokenizers.loader import INPUT_ERROR_STATUS, TIMEOUT_S
from picker.prompts.tokenizers.probes import build_probes
from picker.prompts.tokenizers.sandbox import RenderError, RenderLimitError
from picker.prompts.tokenizers.template import ChatTemplate

_MAX_FILE_BYTES: Final = 128 << 20
_TEMPLATE_CPU_S: Final = 3  # For a new template's trial. If that fails, pods tokenise chats.
_TEMPLATE_MEMORY_BYTES: Final = 1 << 30
_MAX_RENDERED_CHARS: Final = 1 << 20
_LONG_CHAT_TURNS: Final = 100


def _try_template(files: TokenizerFiles) -> None:
    _limit(resource.RLIMIT_CPU, _TEMPLATE_CPU_S)
    _limit(resource.RLIMIT_AS, _TEMPLATE_MEMORY_BYTES)
    template = ChatTemplate(files.templates, files.special_tokens)
    prompts = [p.prompt for _, p in build_probes("") if isinstance(p.prompt, ChatPrompt)]
    turns = [Message("user", "Hi"), Message("assistant", "Hello")] * _LONG_CHAT_TURNS
    for prompt in [*prompts, replace(prompts[0], messages=turns[:-1])]:
        try:
            too_large = len(template.render(prompt)) > _MAX_RENDERED_CHARS
        except RenderLimitError:
            too_large = True
        except RenderError as error:
            too_large = isinstance(error.__context__, MemoryError)
        if too_large:
            raise InputError("its output or its time is out of all proportion")


def _limit(kind: int, value: int) -> None:
    # Not every system offers every limit, and a lower one may be in force already.
    with suppress(ValueError, OSError):
        resource.setrlimit(kind, (value, value))


def _main() -> None:
    signal.alarm(TIMEOUT_S + 5)  # In case the parent is killed first.
    given = sys.stdin.buffer.read()
    try:
        if sys.argv[1] == "fetch":
            _limit(resource.RLIMIT_FSIZE, _MAX_FILE_BYTES)
            sys.stdout.buffer.write(msgspec.json.encode(read_hub(msgspec.json.decode(given))))
        else:
            _try_template(msgspec.json.decode(given, type=TokenizerFiles))
    except InputError as error:
        print(error)
        sys.exit(INPUT_ERROR_STATUS)


if __name__ == "__main__":
    _main()
