"""Simulated pods, and requests for them."""

from loadgen._vocabulary import load_vocabulary
from loadgen.pod._server import SimulatedPod
from loadgen.pod._settings import PodSettings

CHAT = "/v1/chat/completions"
BASE = {"model": "simulated", "max_tokens": 2}


def words(seed, count=2000):
    vocabulary = load_vocabulary(None)
    return vocabulary.text(vocabulary.draw(seed, count))


def chat(text, **fields):
    return {**BASE, "messages": [{"role": "user", "content": text}], **fields}


def pod(**settings):
    return SimulatedPod(PodSettings(**{"time_scale": 1000, "adapters": ("lora",), **settings}))
