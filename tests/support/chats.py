"""Simulated pods, and requests for them."""

from loadgen.pod import PodSettings, SimulatedPod
from loadgen.vocabulary import load_vocabulary

CHAT = "/v1/chat/completions"
BASE = {"model": "simulated", "max_tokens": 2}


def words(seed, count=2000):
    vocabulary = load_vocabulary(None)
    return vocabulary.text(vocabulary.draw(seed, count))


def chat(text, **fields):
    return {**BASE, "messages": [{"role": "user", "content": text}], **fields}


def pod(**settings):
    return SimulatedPod(PodSettings(**{"time_scale": 1000, "adapters": ("lora",), **settings}))
