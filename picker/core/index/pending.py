"""What a pick promises the index until its prompt is prefilled."""

from dataclasses import dataclass, field

from picker.core.index.keys import Prompt
from picker.core.index.tree import Span


@dataclass(slots=True, eq=False)
class Claim:
    """A prompt on its way into a pod's cache. Depths are in blocks."""

    prompt: Prompt
    block_size: int
    made_at: int
    announced_depth: int
    settled_depth: int  # Announced or remembered.
    announceable_depth: int
    path: list[Span] = field(repr=False)
    claimed: list[Span] = field(repr=False)
    was_silent: bool = False

    @property
    def awaits_event(self) -> bool:
        return self.settled_depth < self.announceable_depth

    @property
    def shows_first_token(self) -> bool:
        """Whether the event for its last block marks the end of its prefill."""
        whole = self.announceable_depth >= self.prompt.tokens // self.block_size
        return whole and self.awaits_event
