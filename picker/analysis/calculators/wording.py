"""Figures and sentences that read the same in the terminal and on the pages."""

from picker.analysis.calculators.affinity import Affinity
from picker.analysis.calculators.budget import KvCompression, Speedup

_VERDICTS = {
    "kv_compression": "Compressing the KV cache fits more users than quantising the weights.",
    "weight_quantization": "Quantising the weights fits more users than compressing the KV cache.",
    "tie": "Neither change fits more users than the other.",
}


def number(value: float) -> str:
    """At least three significant digits, and every digit of the whole part."""
    if 0 < abs(value) < 1:
        return f"{value:.3g}"
    decimals = 2 if abs(value) < 10 else 1 if abs(value) < 1000 else 0
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def percent(share: float) -> str:
    return f"{round(share * 100, 1) + 0.0:,.1f}".removesuffix(".0") + "%"


def usd(dollars: float) -> str:
    return f"{'−' if round(dollars) < 0 else ''}${abs(dollars):,.0f}"


def times(multiplier: float) -> str:
    return f"{number(multiplier)}×"


def seconds(time_s: float) -> str:
    for unit, size_s in (("days", 86400), ("hours", 3600), ("min", 60)):
        if time_s >= 2 * size_s:
            return f"{number(round(time_s / size_s, 1))} {unit}"
    return f"{number(time_s)} s" if time_s >= 1 else f"{number(time_s * 1000)} ms"


def counted(amount: float, noun: str) -> str:
    return f"{number(amount)} {noun}{'' if amount == 1 else 's'}"


def trimming(result: Affinity) -> str:
    if result.trim_tokens_to_match is None:
        return "No: deleting the whole shared prefix would save less prefill than routing."
    if result.trim_tokens_to_match == 0:
        return "Yes: routing gains nothing here, so any trimming does better."
    return (
        f"Only if you can delete more than {result.trim_tokens_to_match:,} of the "
        f"{result.leading_tokens_to_read:,} shared tokens."
    )


def verdict(result: KvCompression) -> str:
    return _VERDICTS[result.verdict]


def speedup_caveat(result: Speedup) -> str:
    if result.effective_speedup < 1:
        return "Loading the graph costs more than the GPU saves. Keep the graph in GPU memory."
    return "The published figure holds for analytics on a graph that is already in GPU memory."
