"""What each pod would cost a request, in seconds, and the choice among them.

`scorer` builds the cost's inputs and applies its formula. `selector` chooses by the result.

To add a term to the cost, in `scorer`:

1. Give `PodInputs` a field for each new input, with a default, so that older logs still load.
2. Fill it in `Scorer._inputs`. That runs on one pod's numbers and on a whole pool's arrays, so use
   arithmetic and no branch on a pod's values. What is counted for each pod comes from `LoadRow`.
3. Add the term to `CostTerms`, to its `total_s` and to `cost_terms`.
4. If stored inputs would now give other costs, raise `RULE_VERSION`.

The decision log and `picker explain` then show it. Describe it in docs/design/routing.md.
"""

from picker.core.scoring.load import LoadTable, Work
from picker.core.scoring.pod import Pod, PodGroups
from picker.core.scoring.scorer import (
    RULE_VERSION,
    Candidate,
    PodInputs,
    RequestInputs,
    Scorer,
    cost_order,
    cost_terms,
    held_tokens,
    weighted_tokens,
)
from picker.core.scoring.selector import (
    POLICIES,
    Decision,
    Policy,
    Request,
    Selector,
    Split,
    cheapest,
)
