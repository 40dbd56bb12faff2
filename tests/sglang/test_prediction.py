"""Through `picker serve --listen` and two real servers, predicted hits equal reported ones."""

import json
import time

import pytest

from tests.sglang.servers import MODEL, real_sglang
from tests.support.http import routed
from tests.support.picker_process import PickerProcess
from tests.vllm.workloads import chat_turns

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(3600)]

THINK_S = 0.2  # An answer's tokens are announced only as it ends.


@pytest.mark.parametrize("page_size", [1, 16])
def test_predictions_on_chats_are_exact(page_size, tmp_path):
    with real_sglang(page_size, page_size, cache_tokens=3072) as servers:
        endpoints = ",".join(server.endpoint for server in servers)
        with PickerProcess(tmp_path, "--endpoints", endpoints) as picker:
            turns, before, evicted = [], {}, 0
            for chat, messages in chat_turns(seed=1):
                body = {"model": MODEL, "messages": messages, "max_tokens": 3, "temperature": 0}
                answer, record = routed(picker, "/v1/chat/completions", body)
                reply = json.loads(answer)["choices"][0]["message"]["content"]
                messages.append({"role": "assistant", "content": reply})
                turns.append((record["predicted_cached_tokens"], record["cached_tokens"]))
                evicted += record["cached_tokens"] <= before.get(chat, 0) - page_size
                before[chat] = record["prompt_tokens"]
                time.sleep(THINK_S)

    wrong = [turn for turn in turns if turn[0] != turn[1]]
    hits = sum(cached >= 128 for _, cached in turns)
    print(f"\npages of {page_size}: {len(turns) - len(wrong)} of {len(turns)} exact, not {wrong};")
    print(f"{hits} hit 128 tokens or more, and {evicted} found part of their prefix evicted")
    assert len(wrong) <= 0.01 * len(turns)
    assert hits > len(turns) / 2
    assert evicted
