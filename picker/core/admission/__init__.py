"""Who goes when: the fair queue, and the operator's priorities and model rewrites."""

from picker.core.admission.fair_queue import FairQueue, Waiter
from picker.core.admission.traffic_rules import RewriteRule, Rewrites, TrafficRules
