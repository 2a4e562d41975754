"""The map of where the delays pay, and the advice of `tune`."""

import numpy as np
import pytest

import cflow
from cflow.studies.small_studies import Tuning, delay_gains


@pytest.mark.parametrize(
    ("name", "shape"), [("standard", (3, 3)), ("arch1", (1, 3)), ("ssm_ternary_moe", (3, 1))]
)
def test_only_the_delays_that_apply_are_varied(name, shape):
    spec = cflow.preset(name, size="tiny", layers=2)
    _, gains = delay_gains(spec, cflow.machine("r6i.8xlarge"), {}, lambda *_: None)
    assert np.shape(gains) == shape
    assert gains[0][0] == 1


def test_the_advice_for_a_row_major_model_is_valid_python():
    advice = repr(Tuning({"tile": "row-major", "read_streams": 1}, ()))
    assert advice.endswith("cflow.Engine(model, tile='row-major', read_streams=1)")
