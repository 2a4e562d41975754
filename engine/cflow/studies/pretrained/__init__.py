"""Two claims about delays in a model that was trained without them.

Each is tested here on a shipped model, and shown beside a recorded run on a real one.
"""

from cflow.studies.pretrained.delay_or_cache import delay_beats_a_cache
from cflow.studies.pretrained.repair import delays_cannot_be_retrofitted

# (claim, what its source reports, our test)
PRETRAINED_CLAIMS = [
    (
        "Delays cannot be retrofitted",
        "a model has to be trained with them; no figure",
        delays_cannot_be_retrofitted,
    ),
    (
        "δe beats an expert cache with lookahead, at equal memory",
        "not tested: the paper's control has no cache",
        delay_beats_a_cache,
    ),
]
