"""vLLM's real scheduler as an oracle: drives tests/vllm/scheduler_host.py in vLLM's environment."""

import json
import os
import subprocess
from base64 import b64decode
from contextlib import contextmanager
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[3]
_VENV = _ROOT / ".venv-vllm"

LAYOUTS = (
    *("dense", "dense+eagle", "window-full", "gemma3", "gemma4", "deepseek-v4"),
    *("mamba", "mamba2", "mamba-unit", "window-only"),
    *("dense+ngram", "window-full+eagle", "mamba+eagle"),
)


class RealPod:
    """An empty cache. It replaces the host's earlier pod of the same name."""

    def __init__(self, host, name, layout, cache_tokens, max_model_len):
        self._host, self._name = host, name
        self.about = self._ask(
            layout=layout, cache_tokens=cache_tokens, max_model_len=max_model_len
        )
        self.metrics = self.about["metrics"].encode()

    def serve(self, prompt, output):
        """Returns the cached tokens, and the payloads of the KV events."""
        [cached], payloads = self.serve_together([(prompt, output)])
        return cached, payloads

    def serve_together(self, requests):
        answer = self._ask(requests=requests)
        return answer["cached_tokens"], [b64decode(each) for each in answer["batches"]]

    def play(self, arrivals, step_tokens):
        """What the scheduler does with requests, each given as its step, prompt and output."""
        return self._ask(arrivals=arrivals, step_tokens=step_tokens)

    def _ask(self, **question):
        print(json.dumps({"pod": self._name, **question}), file=self._host.stdin, flush=True)
        if not (line := self._host.stdout.readline()):
            raise RuntimeError("vLLM's scheduler stopped: its error is on standard error")
        return json.loads(line)


@contextmanager
def scheduler_host():
    if not (_VENV / "installed").exists():
        raise RuntimeError("real vLLM is not installed: run tests/vllm/install.sh")
    command = [_VENV / "bin/python", "-P", _ROOT / "tests/vllm/scheduler_host.py"]
    env = os.environ | {"VLLM_LOGGING_LEVEL": "ERROR", "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as host:
        yield host
