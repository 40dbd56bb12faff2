"""Pods made of vLLM's real engine core and a fake model, for any cache layout and with no GPU.

It runs in vLLM's own environment, and `real_scheduler` among the tests' real parts drives it: one
JSON line in, one out. The model reports each layer's cache shape and emits the tokens that it is
told to. vLLM forms the groups, schedules, caches, evicts and writes the events.
"""

import json
import os
import sys
import tempfile
from base64 import b64encode
from collections import deque
from concurrent.futures import Future
from itertools import count
from pathlib import Path
from unittest.mock import MagicMock

import msgspec
import torch
from prometheus_client import generate_latest
from vllm import SamplingParams, __version__
from vllm.config import KVEventsConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils as sizing
from vllm.v1.engine.core import EngineCore
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

STEP_TOKENS = 2048
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 1 << 17,
    "vocab_size": 1 << 18,
}


def shape(block_size, head_size):
    return {
        "block_size": block_size,
        "num_kv_heads": 1,
        "head_size": head_size,
        "dtype": torch.half,
    }


def full(block_size=16, head_size=64):
    return specs.FullAttentionSpec(**shape(block_size, head_size))


def window(tokens):
    return specs.SlidingWindowSpec(**shape(16, 64), sliding_window=tokens)


def mamba_layers():
    attention = full(528)
    state = specs.MambaSpec(
        block_size=528,
        shapes=((8,),),
        dtypes=(torch.half,),
        page_size_padded=attention.page_size_bytes,
        mamba_cache_mode="align",
    )
    return [state] * 3 + [attention]


def deepseek_layers():
    def recent(block_size, tokens, head_size):
        return specs.SlidingWindowMLASpec(**shape(block_size, head_size), sliding_window=tokens)

    def compressed(ratio):
        return specs.MLAAttentionSpec(**shape(256, 64), tokens_per_state=ratio)

    near = recent(64, 128, 64)
    return [near, near, compressed(4), compressed(128), recent(4, 8, 512), recent(8, 128, 256)]


_MAMBA = {"block_size": 528, "mamba_cache_mode": "align", "mamba_block_size": 528}
# Each layout's layers, and its flags.
LAYOUTS = {
    "dense": ([full()], {}),
    "window-full": ([window(128), full()], {}),
    "gemma3": ([window(1024)] * 5 + [full()], {}),
    "gemma4": ([window(1024)] * 5 + [full(32, 32)], {}),
    "deepseek-v4": (deepseek_layers(), {"block_size": 256}),
    "mamba": (mamba_layers(), _MAMBA),
    "mamba2": (mamba_layers()[::-1], _MAMBA),  # The full group comes first.
    "mamba-unit": (mamba_layers(), _MAMBA | {"prefix_match_unit": 16}),
    "window-only": ([window(1024)], {}),
}


class Pod:
    """`layout` is a name in `LAYOUTS`, with `+eagle` or `+ngram` after it for speculation."""

    def __init__(self, model, layout, cache_tokens, max_model_len):
        name, _, speculation = layout.partition("+")
        layers, flags = LAYOUTS[name]
        self.config = config = _config(model, max_model_len, speculation, flags)
        self.outputs, self.batches, self.ids = {}, [], map(str, count())
        layers = {f"model.layers.{number}.attn": spec for number, spec in enumerate(layers)}
        self.layers = layers
        executor = MagicMock()
        executor.get_kv_cache_specs = lambda: [dict(layers)]
        executor.get_supported_kv_cache_layouts = lambda: [["BLHNC"]]
        executor.determine_available_memory = lambda: [_bytes_for(config, layers, cache_tokens)]
        executor.execute_model = self._execute
        self.core = EngineCore(config, lambda _: executor, log_stats=True)
        self.core.scheduler.kv_event_publisher.publish = self._publish

    def describe(self):
        PrometheusStatLogger(self.config).log_engine_initialized()
        lines = generate_latest().decode().splitlines()
        wanted = ("vllm:cache_config_info", "vllm:spec_decode_num_drafts_total")
        groups = self.core.scheduler.kv_cache_config.kv_cache_groups
        return {
            "vllm": __version__,
            "metrics": "".join(f"{line}\n" for line in lines if line.startswith(wanted)),
            "block_sizes": [group.kv_cache_spec.block_size for group in groups],
            "bytes_per_token": self._bytes_per_token(groups),
        }

    def _bytes_per_token(self, groups):
        """Of the layers that keep every token. A group's own spec may stand for unlike layers."""
        kept = [self.layers[name] for group in groups for name in group.layer_names]
        growing = [spec for spec in kept if isinstance(spec, specs.FullAttentionSpec)]
        return sum(spec.real_page_size_bytes / spec.block_size for spec in growing)

    def serve(self, requests):
        """Runs prompts with their outputs, all at once."""
        hits = {}
        for prompt, output in requests:
            name = next(self.ids)
            hits[name] = None
            self._add(name, prompt, output)
        while self.core.scheduler.has_requests():
            for outputs in self.core.step()[0].values():
                for each in outputs.outputs:
                    if hits[each.request_id] is None:
                        hits[each.request_id] = each.prefill_stats.num_cached_tokens
        batches, self.batches, self.outputs = self.batches, [], {}
        return {"cached_tokens": list(hits.values()), "batches": batches}

    def play(self, arrivals, step_tokens):
        """Adds each request before its step, and lists what the scheduler does with them."""
        scheduler, history, started = self.core.scheduler, [], set()
        scheduler.max_num_scheduled_tokens = step_tokens
        coming = deque(enumerate(arrivals))
        for step in count():
            while coming and coming[0][1][0] == step:
                number, (_, prompt, output) = coming.popleft()
                self._add(str(number), prompt, output)
            if not scheduler.has_unfinished_requests():
                if coming:
                    continue
                break
            before = list(scheduler.running)
            answers = [each for some in self.core.step()[0].values() for each in some.outputs]
            did = self.last_step
            for name in [each.request_id for each in reversed(before)]:
                if name in did.preempted_req_ids:
                    history.append([step, int(name), "preempted"])
            again = did.scheduled_cached_reqs
            hits = dict(zip(again.req_ids, again.num_computed_tokens, strict=True))
            hits |= {each.req_id: each.num_computed_tokens for each in did.scheduled_new_reqs}
            for name in did.num_scheduled_tokens:
                if name not in [each.request_id for each in before]:
                    history.append([step, int(name), "admitted", hits[name]])
            for each in answers:
                if (name := each.request_id) not in started:
                    started.add(name)
                    cached = each.prefill_stats.num_cached_tokens
                    history.append([step, int(name), "first token", cached])
            history += [[step, int(e.request_id), "finished"] for e in answers if e.finished]
        return history

    def _add(self, name, prompt, output):
        self.outputs[name] = iter(output)
        sampling = SamplingParams(max_tokens=len(output), ignore_eos=True)
        hasher = self.core.request_block_hasher
        self.core.add_request(Request(name, prompt, sampling, None, block_hasher=hasher))

    def _execute(self, step, non_block):
        self.last_step = step
        names, requests = list(step.num_scheduled_tokens), self.core.scheduler.requests
        sampled = [
            [next(self.outputs[name])]
            if requests[name].num_computed_tokens >= requests[name].num_tokens
            else []
            for name in names
        ]
        places = {name: place for place, name in enumerate(names)}
        done = Future()
        done.set_result(ModelRunnerOutput(names, places, sampled))
        return done

    def _publish(self, batch):
        self.batches.append(b64encode(msgspec.msgpack.encode(batch)).decode())


def _config(model, max_model_len, speculation, flags):
    ngram = {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_max": 2}
    config = EngineArgs(
        model=model,
        skip_tokenizer_init=True,
        max_model_len=max_model_len,
        max_num_batched_tokens=STEP_TOKENS,
        enable_prefix_caching=True,
        enforce_eager=True,
        async_scheduling=False,
        kv_events_config=KVEventsConfig(enable_kv_cache_events=True, publisher="null"),
        speculative_config=ngram if speculation else None,
    ).create_engine_config()
    # Set afterwards, since the stand-in model has none of these layers.
    for flag, value in ({"block_size": 16} | flags).items():
        setattr(config.cache_config, flag, value)
    if speculation:
        config.speculative_config.method = speculation
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    return config


def _bytes_for(config, layers, cache_tokens):
    """The memory with which vLLM reports a cache of about so many tokens."""
    plenty = 1 << 36
    caches = sizing.get_kv_cache_configs(config, [dict(layers)], [plenty])
    cache = sizing.generate_scheduler_kv_cache_config(caches)
    return plenty * cache_tokens // sizing.get_kv_cache_capacity(config, cache)[0] + 1024


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output.
    pods = {}
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(MODEL))
        for line in sys.stdin:
            asked = json.loads(line)
            name = asked.pop("pod")
            if "layout" in asked:
                pods[name] = Pod(model, **asked)
                answer = pods[name].describe()
            elif "arrivals" in asked:
                answer = pods[name].play(**asked)
            else:
                answer = pods[name].serve(**asked)
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
