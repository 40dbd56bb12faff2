"""What the pods are and what they say: membership, metrics and KV events."""

from picker.engines.events import in_slices
from picker.engines.fleet import Fleet
from picker.engines.status import EventsFault, PodStatus, ReadFault
