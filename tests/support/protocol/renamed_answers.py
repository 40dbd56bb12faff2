"""Answers from the model `served`, each beside what a client that asked for another must get."""

import json

ASKED, SERVED = 'my "chat"', "served"


def _answers(name, separators):
    tool_call = {"type": "tool_use", "input": {"model": SERVED, "message": {"model": SERVED}}}
    text = f'"model":"{SERVED}" ' + '\\"{[' * 700

    def encode(value):
        return json.dumps(value, separators=separators).encode()

    def events(*values):
        return b': a stray " in a comment\n\n' + b"".join(
            b"data: %s\n\n" % encode(each) for each in values
        )

    return [
        encode({"content": [tool_call, {"text": text}], "model": name, "other": SERVED}),
        encode({"input": {"model": SERVED}, "model": name}),
        encode({"model": SERVED + "-2"}),
        events({"message": {"model": name}}, {"content_block": tool_call}, {"model": name}),
        events({"response": {"text": text, "metadata": {"model": SERVED}, "model": name}}),
    ]


ANSWERS = [
    pair
    for separators in [(",", ":"), (", ", " : ")]
    for pair in zip(_answers(SERVED, separators), _answers(ASKED, separators), strict=True)
]
