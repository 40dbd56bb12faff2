"""What a request asks of the engine, beyond one answer to the one prompt that we read."""

from typing import Final

from msgspec import Struct

# A client can ask for any number, and it counts against a pod until the pod refuses it.
MAX_SEQUENCES: Final = 1024


class Demand(Struct, frozen=True, kw_only=True):
    """The engine runs a sequence for each sample of each prompt, and counts each as a request."""

    prompts: int = 1  # More in a batch, of which only the first is read.
    other_tokens: int = 0  # An estimate for the batch's other prompts.
    samples: int = 1  # The client's `n`. In a beam search, the number of beams.
    is_beam_search: bool = False  # Each beam is then a new request for every token.
    skips_cache: bool = False  # The engine computes the whole prompt, though it stores it.
    may_be_cut: bool = False  # The engine drops the start of a prompt that does not fit.

    @property
    def sequences(self) -> int:
        return min(self.prompts * self.samples, MAX_SEQUENCES)

    @property
    def is_one_request(self) -> bool:
        """If not, the response's `cached_tokens` speaks of just one of the engine's requests."""
        return self.prompts == self.samples == 1 and not self.is_beam_search


PLAIN: Final = Demand()


def samples_for(n: int | None) -> int:
    return min(n, MAX_SEQUENCES) if n and n > 1 else 1
