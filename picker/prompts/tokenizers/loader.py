"""Loads one model's tokenizer in the background, until it succeeds."""

import asyncio
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Final

import msgspec
from msgspec.structs import replace

from picker.errors import InputError
from picker.prompts.tokenizers.files import TokenizerFiles
from picker.prompts.tokenizers.local import LocalTokenizer, build_tokenizers
from picker.tasks import supervise

_log = logging.getLogger(__name__)

TIMEOUT_S: Final = 90  # For one job of the child process.
INPUT_ERROR_STATUS: Final = 2
_FIRST_RETRY_S: Final = 2.0
_LAST_RETRY_S: Final = 600.0


class TokenizerLoader:
    def __init__(self, names: tuple[str, ...], files: TokenizerFiles | None = None) -> None:
        """`names` are hub names to try in order, or just a label for `files` that are at hand."""
        self.variants: tuple[LocalTokenizer, ...] = ()
        self.tried = asyncio.Event()
        self.loaded = asyncio.Event()
        self._files = files
        self.task = supervise(partial(self._run, names))

    async def _run(self, names: tuple[str, ...]) -> None:
        for wait_s in backoff_s(_FIRST_RETRY_S, _LAST_RETRY_S):
            causes = []
            for name in names:
                try:
                    self.variants = await self._load(name)
                except InputError as error:
                    causes.append(str(error))
                except Exception as error:
                    causes.append(f"loading {name} failed with {type(error).__name__}")
                else:
                    self.loaded.set()
                    self.tried.set()
                    return
            if not self.tried.is_set():
                _log.warning(
                    "no local tokenizer yet, so pods will tokenise: %s. Retrying; "
                    "--tokenizer can name a folder that holds the files",
                    "; ".join(causes),
                )
                self.tried.set()
            await asyncio.sleep(wait_s)

    async def _load(self, name: str) -> tuple[LocalTokenizer, ...]:
        files = self._files
        if files is None:
            files = msgspec.json.decode(await _run_child("fetch", name), type=TokenizerFiles)
        if files.templates:
            try:
                await _run_child("try-template", files)
            except InputError as error:
                _log.warning(
                    "the chat template of %s is not used, as its trial failed: %s", name, error
                )
                files = replace(files, templates={})
        return await asyncio.to_thread(build_tokenizers, name, files)


def backoff_s(first_s: float, last_s: float) -> Iterator[float]:
    while True:
        yield first_s
        first_s = min(2 * first_s, last_s)


async def _run_child(job: str, given: object) -> bytes:
    """Raises `InputError` if the job failed, and `TimeoutError` if it did not end."""
    # -P and our own search path: the child imports what we do, whatever the working folder holds.
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "picker.prompts.tokenizers.child", job),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    try:
        async with asyncio.timeout(TIMEOUT_S):
            output, _ = await child.communicate(msgspec.json.encode(given))
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError):
                child.kill()
            await child.wait()
    if child.returncode == INPUT_ERROR_STATUS:
        raise InputError(output.decode(errors="replace").strip())
    if child.returncode != 0:
        raise InputError(f"the {job} process broke a limit or crashed (status {child.returncode})")
    return output
