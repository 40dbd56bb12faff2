"""Who goes when: the admission queue, and the operator's priorities and model rewrites.

Start at `queue`. It keeps requests in a `fair_queue`, and asks `seating` whether a pod's
`working_set` has room, and `pacing` whether its `streams` can bear a prefill.
"""

from picker.core.admission.pacing import Targets
from picker.core.admission.queue import Admission, Limits
from picker.core.admission.ticket import Ticket
from picker.core.admission.traffic_rules import RewriteRule, Rewrites, TrafficRules
