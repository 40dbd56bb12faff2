"""Prints the cache that vLLM's own layers ask for, for each config.json given on standard input.

It runs in vLLM's environment: one JSON line in, one out. Models are built on the meta device, so
they need neither weights nor memory.
"""

import json
import math
import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.registry import ModelRegistry, _ModelInfo
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import MambaSpec


def layer_specs(folder):
    config = EngineArgs(
        model=str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=512
    ).create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
        destroy_model_parallel()  # Only a model with experts gets a group for them.
        ensure_model_parallel_initialized(1, 1)
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            initialize_model(config)
        return [
            layer.get_kv_cache_spec(config)
            for layer in config.compilation_config.static_forward_context.values()
            if hasattr(layer, "get_kv_cache_spec")
            and not getattr(layer, "kv_sharing_target_layer_name", None)
        ]


def sizes(specs):
    """Bytes a token and fixed bytes, with full windows and no padding."""
    growing = fixed = 0
    for spec in specs:
        if isinstance(spec, MambaSpec):
            parts = zip(spec.shapes, spec.dtypes, strict=True)
            fixed += sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)
            continue
        per_token = spec.real_page_size_bytes / spec.block_size
        window = getattr(spec, "sliding_window", None) or getattr(spec, "attention_chunk_size", 0)
        if window:
            fixed += per_token * window
        else:
            growing += per_token
    return [growing, fixed]


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output.
    # vLLM would start a process to inspect each model's class, which takes ten seconds.
    type(ModelRegistry.models["LlamaForCausalLM"]).inspect_model_cls = lambda entry: (
        _ModelInfo.from_model_cls(entry.load_model_cls())
    )
    # Text models import these beside their vision parts, and they need torchvision.
    for module in ("qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl"):
        sys.modules[f"transformers.models.{module}"] = MagicMock()
    with tempfile.TemporaryDirectory() as scratch:
        for number, line in enumerate(sys.stdin):
            folder = Path(scratch, str(number))
            folder.mkdir()
            (folder / "config.json").write_text(line)
            try:
                answer = sizes(layer_specs(folder))
            except Exception as error:
                answer = repr(error)
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
