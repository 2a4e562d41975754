"""Two claims about delays in a model that was trained without them.

Each is tested here on a shipped model, and shown beside a recorded run on a real one.
"""

from cflow.studies.lab import Row
from cflow.studies.pretrained.delay_or_cache import delay_beats_a_cache
from cflow.studies.pretrained.repair import delays_cannot_be_retrofitted
from cflow.studies.scorecard import PARTLY_RECORDED, RECORDED

PRETRAINED_CLAIMS = [
    Row(
        "Delays cannot be added to a model after its training",
        "a model has to be trained with them; no figure",
        delays_cannot_be_retrofitted,
        RECORDED,
    ),
    Row(
        "Adding an expert delay beats reading the likely experts early",
        "not tested: its control neither caches experts nor reads them early",
        delay_beats_a_cache,
        PARTLY_RECORDED,
    ),
]
