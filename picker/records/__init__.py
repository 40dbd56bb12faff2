"""The decision log and the fleet snapshots: their formats, writer and reader.

`usage.py` reads from a passing response what a record needs of it.
"""

from picker.records.costs import (
    agrees,
    candidate_record,
    candidate_records,
    choice_agrees,
    recompute,
    rule_record,
    was_diverted,
)
from picker.records.fingerprint import Fingerprinter
from picker.records.pace import SNAPSHOT_TICK_S, SnapshotPace, longest_snapshot_gap_s
from picker.records.reader import LogReader
from picker.records.response_ids import request_id_in, response_digest
from picker.records.schema import (
    DECISION_SUFFIX,
    FORMAT_VERSION,
    SNAPSHOT_SUFFIX,
    CandidateRecord,
    DecisionRecord,
    FleetSnapshot,
    LiveRecord,
    PodSnapshot,
    SpillRecord,
)
from picker.records.usage import ResponseScanner, StreamError, Usage
from picker.records.writer import LogWriter
