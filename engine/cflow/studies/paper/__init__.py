"""The paper's eight claims, each against a control, and the comparison that it did not make.

Each test measures, hands its numbers to a rule that gives the verdict, and puts them in words.
"""

from cflow.studies.lab import Row
from cflow.studies.paper import kernels, peer, reading
from cflow.studies.scorecard import ANALYTIC, SIMULATED

PAPER_CLAIMS = [
    Row(
        "Only the top-k experts are read",
        "16× fewer expert bytes with top-8 of 128",
        reading.only_chosen_experts,
    ),
    Row(
        "Tiles cut L1 read misses",
        "7.29× fewer, on a Xeon E5-2650",
        kernels.tiles_cut_misses,
        SIMULATED,
    ),
    Row(
        "The SIMD kernels for Q4_0 match the reference",
        "the same likeliest token, and 27 of the 32 likeliest",
        kernels.simd_matches,
    ),
    Row(
        "Fusing matrices that share an input saves loads of activations",
        "yes, for Q, K and V and for gate and up; no figure",
        kernels.fusing_helps,
        SIMULATED,
    ),
    Row(
        "The file holds the weights in the order of their use",
        "yes, by construction",
        reading.compute_order,
        ANALYTIC,
    ),
    Row(
        "A prefetch instruction speeds up one stream of reads",
        "not tested: the prefetch that it found 4% slower is reported to be a separate thread",
        kernels.prefetch_helps,
    ),
    Row(
        "Delays cut the critical path, and hide the disk",
        "9.00 to 4.50 MB; up to 1.68× as fast from disk",
        reading.delays_pay,
    ),
    Row(
        "Ordering the file by stage (.vflow) speeds up reading ahead",
        "its own test was inconclusive",
        reading.stage_major_helps,
    ),
    Row(
        "The engine is faster than llama.cpp",
        "5.94 against 4.75 tok/s, on different models",
        peer.faster_than_llama_cpp,
    ),
]
