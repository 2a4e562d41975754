"""`claims`: the list of every claim with its test, and the run of those tests on this computer."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from cflow.errors import CflowError, brief, check_callback, check_choice, check_int, require
from cflow.host.machine import machine
from cflow.studies.lab import Lab
from cflow.studies.neighbours import hact, hact_training, resident, silicon
from cflow.studies.paper import kernels, peer, reading
from cflow.studies.pretrained import delay_or_cache, repair
from cflow.studies.scorecard import ALWAYS_RECORDED, Claim, Scorecard, recorded_scorecard, today
from cflow.weights.sources import Progress

# In the order of their numbers, which begin at 1.
CLAIMS: list[tuple[Claim, Callable[[Lab], Claim]]] = [
    (reading.CHOSEN_EXPERTS, reading.only_chosen_experts),
    (kernels.TILES, kernels.tiles_cut_misses),
    (kernels.SIMD, kernels.simd_matches),
    (kernels.FUSING, kernels.fusing_helps),
    (reading.ORDER, reading.compute_order),
    (kernels.PREFETCH, kernels.prefetch_helps),
    (reading.DELAYS, reading.delays_pay),
    (reading.STAGE_MAJOR, reading.stage_major_helps),
    (peer.LLAMA_CPP, peer.faster_than_llama_cpp),
    (silicon.TERNARY, silicon.ternary_kernels),
    (silicon.CONTEXT, silicon.speed_against_context),
    (silicon.GROWTH, silicon.growing_total),
    (resident.DECOUPLING, resident.schedules),
    (resident.BATCH, resident.batches),
    (resident.PIPELINE, resident.pipelines),
    (hact.CLIFF, hact.cliff),
    (hact_training.PRUNING, hact_training.pruning),
    (hact.KV_BLOCKS, hact.kv_layouts),
    (hact_training.FIRING, hact_training.firing),
    (repair.NO_RETROFIT, repair.delays_cannot_be_retrofitted),
    (delay_or_cache.DELAY_WINS, delay_or_cache.delay_beats_a_cache),
]


def claims(
    *, quick: bool = False, rows: Iterable[int] | None = None, progress: Progress | None = None
) -> Scorecard:
    """The scorecard, or only the `rows` with those numbers, such as [1, 7].

    `quick` uses smaller models and shorter turns, so its intervals are wider.
    """
    check_callback("progress", progress)
    check_choice("quick", quick, (True, False))
    numbers = checked_rows(rows)
    tested: list[Claim] = []

    def report(*_: int) -> None:
        if progress:
            progress(len(tested), len(numbers))

    lab = Lab(quick, report)
    for number in numbers:
        if number in ALWAYS_RECORDED:
            tested.append(recorded_scorecard().claims[number - 1])
        else:
            tested.append(run_test(number, lab))
        report()
    return Scorecard(machine().name, quick, tuple(tested))


def checked_rows(rows: Iterable[int] | None) -> list[int]:
    """The numbers of the claims that `rows` asks for, in order. None asks for them all."""
    if rows is None:
        return [claim.number for claim, _ in CLAIMS]
    given = rows if isinstance(rows, Iterable) else ()
    numbers = sorted({check_int("Each of rows", number, 1, len(CLAIMS)) for number in given})
    require(numbers, f"rows must list the numbers of claims, such as [1, 7], not {brief(rows)}.")
    return numbers


def run_test(number: int, lab: Lab) -> Claim:
    """The claim of that number, tested here. If its test cannot run, the method gives the cause."""
    claim, test = CLAIMS[number - 1]
    if number >= silicon.TERNARY.number:
        lab.free_model()  # only the paper's claims use it, and the others need its memory
    try:
        claim = test(lab)
    except CflowError as error:  # too little memory, no disk, no peer
        claim = replace(claim, method=str(error))
    return replace(claim, cpu=machine().name, date=today())
