"""How far the hits that a pod reports have borne out what we believed it held."""

# A shorter hit says little, as a block or two can be lost to rounding.
_MIN_JUDGED_TOKENS = 128
_KEPT_WHEN_WRONG = 0.6
_REGAINED_WHEN_RIGHT = 0.3
_FLOOR = 0.1

# One wrong prediction leaves trust above this, and two in a row take it below.
LOW_TRUST = 0.5
# Four in a row: the entries are worth less than none.
NO_TRUST = 0.15


def revised(trust: float, believed_tokens: int, reported_tokens: int) -> float:
    if believed_tokens < _MIN_JUDGED_TOKENS:
        return trust
    if 2 * reported_tokens < believed_tokens:
        return max(_FLOOR, trust * _KEPT_WHEN_WRONG)
    return trust + (1 - trust) * _REGAINED_WHEN_RIGHT


def credit(trust: float) -> float:
    """The share of a believed hit that a pick counts on."""
    return trust if trust < LOW_TRUST else 1.0
