"""What an engine step costs, fitted to what the pods did.

This is the simulator's pod model. A step has a fixed cost, and a cost for each token in it:

    busy time = step_s × steps + token_s × tokens + context_s × output tokens

The simulator's two costs for context are folded in at the traffic's own prompt length.
"""

from collections.abc import Sequence
from math import exp
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from picker.server.scaling.activity import TICK_S, Activity

_MEMORY_S = 3600.0
_MIN_BUSY_TICKS = 3
_BUSY, _TOKENS, _OUTPUT, _STEPS = range(4)  # The columns.
# Where the data cannot tell the costs apart, this settles on the fixed one.
_RIDGE = np.diag([1e-9, 1e-4, 1e-4, 1e-9])
_SMALL_BATCH = 4
_MIN_BATCH_SPREAD = 0.15


class StepCost(NamedTuple):
    step_s: float
    token_s: float  # For a prefilled or a decoded token.
    context_s: float  # More for a decoded token, which reads its whole context.
    is_settled: bool  # Batches varied enough, or were small enough, to show `step_s` by itself.


class StepCostFit:
    """Least squares over all the pods of a model, in which old evidence fades."""

    def __init__(self) -> None:
        self._products = np.zeros((4, 4))  # Of the columns in `add`, summed.

    def add(self, activities: Sequence[Activity]) -> None:
        rows = np.array(
            [
                (a.busy, -a.prefill_tokens - a.output_tokens, -a.output_tokens, -a.steps)
                for a in activities
            ]
        )
        if rows.any():  # An idle night forgets nothing.
            self._products = self._products * exp(-TICK_S / _MEMORY_S) + rows.T @ rows

    def cost(self) -> StepCost | None:
        """None until the pods have been seen at work."""
        products = self._products
        busy = products[_BUSY]
        if busy[_BUSY] < _MIN_BUSY_TICKS - 0.1 or not busy[_TOKENS]:
            return None
        if not busy[_STEPS]:  # No output, as with embeddings.
            return StepCost(0.0, float(-busy[_BUSY] / busy[_TOKENS]), 0.0, is_settled=True)
        scale = np.sqrt(products.diagonal())
        unit = products / np.outer(scale, scale) + _RIDGE
        by_time, by_steps = (_fit(unit, predicted) / scale for predicted in (_BUSY, _STEPS))
        # Steps come from a sampled gauge, which is noisy for small batches. Noise biases a fit
        # unless it is in what is predicted. For large batches, predicting the time is more exact.
        batch = scale[_OUTPUT] / scale[_STEPS]
        weight = batch**2 / (batch**2 + _SMALL_BATCH**2)
        costs = weight * by_time / by_time[_BUSY] + (1 - weight) * by_steps / by_steps[_BUSY]
        _, token_s, context_s, step_s = costs.tolist()
        is_settled = batch < 2 or 1 - unit[_OUTPUT, _STEPS] ** 2 > _MIN_BATCH_SPREAD**2
        return StepCost(step_s, token_s, context_s, bool(is_settled))


def _fit(products: NDArray[np.float64], predicted: int) -> NDArray[np.float64]:
    """The columns' weights, none negative and 1 for `predicted`, whose sum comes nearest to 0."""
    other = _STEPS if predicted == _BUSY else _BUSY
    fits = []
    for terms in ([other, _TOKENS, _OUTPUT], [other, _TOKENS], [other, _OUTPUT], [other]):
        weights = np.eye(4)[predicted]
        weights[terms] = np.linalg.solve(products[terms][:, terms], -products[terms, predicted])
        if weights.min() >= 0:
            if len(terms) == 3:
                return np.asarray(weights)
            fits.append(weights)
    return np.asarray(min(fits, key=lambda weights: float(weights @ products @ weights)))
