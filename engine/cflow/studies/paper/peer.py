"""Claim 9: the whole engine against llama.cpp."""

from cflow.errors import require
from cflow.host.extras import how_to_install
from cflow.measure.bench import bench
from cflow.measure.peers.rivals import is_installed
from cflow.studies.geometries import GEOMETRIES
from cflow.studies.lab import Lab
from cflow.studies.rules import verdict_on_ratio
from cflow.studies.scorecard import Claim, figure
from cflow.weights.timing_models import cloned_model

LLAMA_CPP = Claim(
    9, "The engine is faster than llama.cpp", "5.94 against 4.75 tok/s, on different models"
)


def faster_than_llama_cpp(lab: Lab) -> Claim:
    require(is_installed("llama.cpp"), f"llama.cpp is not installed. {how_to_install('llama.cpp')}")
    model = cloned_model(GEOMETRIES["smollm2-135m"], "q4_0")
    result = bench(
        model, against="llama.cpp", tokens=16 if lab.quick else 128, rounds=4 if lab.quick else 9
    )
    (ours, peer), gain = result.engines, result.ratio
    assert gain
    settings = peer.settings.partition("; CPU")[0]  # without the long list of its build's flags
    return LLAMA_CPP.tested(
        verdict_on_ratio(gain),
        judged=[figure("Our speed of decoding, against llama.cpp's", gain)],
        others=[
            figure("Our speed", ours.tokens_per_second, "tok/s"),
            figure("llama.cpp's speed", peer.tokens_per_second, "tok/s"),
        ],
        method=f"Measured in turns with {peer.engine}, on {result.threads} threads, on the same "
        "random Q4_0 weights in SmolLM2-135M's shape. Ours runs with its defaults, and llama.cpp "
        f"with the fastest of the settings that were tried ({settings}).",
    )
