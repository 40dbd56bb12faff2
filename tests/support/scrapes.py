"""A made-up pod's metrics."""

from picker.core import PodMetrics


def scrape(now_s, running):
    """A pod whose step takes 10 ms, and 1 ms more for each running request."""
    tokens = round(now_s * running / (0.01 + 0.001 * running))
    return PodMetrics(
        running=running,
        waiting=0,
        prompt_tokens_total=0,
        output_tokens_total=tokens,
        prefill_requests_total=tokens // 200,
    )
