"""Breaks pods and replicas under load, and judges what clients and logs saw."""

from loadgen.bench.chaos.cli import chaos
from loadgen.bench.chaos.stack import CHUNK_TOKENS, TIME_SCALE, Replica
from loadgen.bench.chaos.traffic import Door, Traffic, hit_rate
from loadgen.bench.chaos.verdicts import MAX_FIRST_BYTE_S
