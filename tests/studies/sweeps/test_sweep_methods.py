"""A measure's results may change only together with its number in `METHODS`.

The figures here are no oracle. They are what each method gave, so that a change shows. If one
differs, raise the measure's number, and record the new figures under it.
"""

import pytest

import cflow
from cflow.studies.sweeps.point import METHODS

# The options are given whose defaults follow the computer that runs the test.
ENGINE = {"threads": 2, "tile": (32, 64), "read_streams": 1, "activations": "f32"}
VARIED = {"quant": "q4_0", "kv_cache": ["float", "int8"]}
XEON = {"machine": "xeon-e5-2650"}
TRAINING = {"size": "tiny", "layers": 2, "corpus": "stories", "tokens": 256, "batch": 2}
GRIDS = {
    "speed": ENGINE | {"quant": "q4_0", "tokens": 2},
    "quality": ENGINE | VARIED | {"context": 32, "max_tokens": 96, "tokens": 2},
    "predict": ENGINE | VARIED | XEON,
    "misses": ENGINE | VARIED | XEON,
    "fit": VARIED | XEON | {"threads": 2, "context": 128},
    "training": TRAINING | {"sequence": 32},
}
RECORDED = {
    ("speed", 2): {"streamed_bytes": [820662]},
    ("quality", 2): {"perplexity": [29.9399, 29.9626], "kl": [0.000223756, 0.000135312]},
    ("predict", 2): {"tokens_per_second": [2044.46, 2047.24]},
    ("misses", 2): {"l1": [15643, 14727], "l2": [15531, 14575]},
    ("fit", 4): {
        "total_bytes": [167695168, 167437120],
        "first_token_seconds": [0.00685264, 0.00685256],
    },
    ("training", 2): {"validation_loss": [7.52206]},
}


@pytest.mark.slow
@pytest.mark.parametrize("measure", METHODS)
def test_a_method_gives_what_it_gave_when_it_got_its_number(tmp_path, measure):
    text = "stories" if measure == "quality" else None
    out = tmp_path / "sweep.jsonl"
    table = cflow.sweep("standard", GRIDS[measure], measure=measure, text=text, out=out)
    for column, figures in RECORDED[measure, METHODS[measure]].items():
        # CPUs round differently, which moves a small KL by some percent.
        assert list(table[column]) == pytest.approx(figures, rel=1e-3, abs=4e-5), column
