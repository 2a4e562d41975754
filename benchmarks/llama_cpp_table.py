"""The table in docs/performance.md: this engine against a native llama.cpp, and against any
llama-bench program, on the same weights and in the same rounds.

The table goes to standard output as Markdown, and each race's details to standard error.
"""

import argparse
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import cflow
from cflow.formats.gguf.export import export_gguf
from cflow.host.files import replacing, scratch_folder
from cflow.measure.bench import Benchmark, race
from cflow.measure.peers.llama_cpp import quantise_file
from cflow.measure.routing import choices, experts_touched
from cflow.measure.workload import Workload
from cflow.studies.geometries import GEOMETRIES

CHECKPOINTS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
SMALL, DENSE = "smollm2-135m", "dense-1.1b"
DECODE, PROMPT = Workload(128), Workload(512, prefill=True)


@dataclass(frozen=True)
class Row:
    title: str
    model: str
    quant: str
    work: Workload
    threads: int = 2
    rounds: int = 7


ROWS = {
    "decode": Row("SmolLM2-135M, Q4_0", SMALL, "q4_0", DECODE),
    "depth": Row("The same at depth 1,024", SMALL, "q4_0", Workload(64, 1024)),
    "one-thread": Row("The same on one thread", SMALL, "q4_0", Workload(64), threads=1),
    "q8_0": Row("SmolLM2-135M, Q8_0", SMALL, "q8_0", Workload(64)),
    "q4_k_m": Row("SmolLM2-135M, Q4_K_M", SMALL, "q4_k_m", Workload(64)),
    "dense": Row("1.1 B dense, Q4_0", DENSE, "q4_0", Workload(16)),
    "dense-q4_k_m": Row("1.1 B dense, Q4_K_M", DENSE, "q4_k_m", Workload(16)),
    "moe": Row("1.4 B mixture, top-8 of 32, Q4_0", "moe-1.4b", "q4_0", Workload(32)),
    "granite": Row("Granite 3.1 1B-A400M, Q4_0, Q8_0 head", "granite", "q4_0", Workload(32)),
    "prefill": Row("A prompt of 512: 135 M, Q4_0", SMALL, "q4_0", PROMPT),
    "prefill-q8_0": Row("A prompt of 512: 135 M, Q8_0", SMALL, "q8_0", PROMPT),
    "prefill-q4_k_m": Row("A prompt of 512: 135 M, Q4_K_M", SMALL, "q4_k_m", PROMPT),
    # A turn of these takes seconds, so it is steadier, and fewer rounds will do.
    "prefill-dense": Row("A prompt of 512: 1.1 B, Q4_0", DENSE, "q4_0", PROMPT, rounds=4),
    "prefill-dense-q4_k_m": Row(
        "A prompt of 512: 1.1 B, Q4_K_M", DENSE, "q4_k_m", PROMPT, rounds=4
    ),
}


def gguf_file(folder: Path, name: str, quant: str) -> Path:
    """The file that every engine runs, made unless `folder` has it. llama.cpp's own quantiser makes
    Q4_K_M, from Q8_0. Otherwise all matrices but Granite's head have the one format."""
    path = folder / f"{name}-{quant}.gguf"
    if path.exists():
        return path
    if quant == "q4_k_m":
        source = gguf_file(folder, name, "q8_0")
        with replacing(path) as partial:
            quantise_file(source, partial, "Q4_K_M")
    elif name in CHECKPOINTS:
        head_quant = "q8_0" if name == "granite" else quant
        export_gguf(cflow.load(CHECKPOINTS[name], quant=quant, head_quant=head_quant), path)
    else:
        export_gguf(cflow.random_model(GEOMETRIES[name], quant=quant), path)
    return path


def experts_used(model: cflow.Model, work: Workload) -> str:
    """With random weights, routing has to vary, or the experts would stay in cache."""
    spec = model.spec
    with cflow.Engine(model, context=work.context) as engine:
        touched = experts_touched(choices(engine, work.ids(spec.vocab_size)))
    return f"{work.context} tokens chose {touched} of {spec.layers * spec.experts} experts."


def line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def heading(results: list[Benchmark]) -> str:
    names = ["llama.cpp", *(result.engines[1].engine for result in results[1:])]
    titles = [title for name in names for title in (f"{name}, tok/s", "Ratio")]
    cells = ["Work", "cflow-lab, tok/s", *titles, "Our share of the roof"]
    return f"{line(cells)}\n|---|--:|{'--:|---|' * len(names)}--:|"


def table_row(row: Row, results: list[Benchmark]) -> str:
    def speed(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"

    ours = results[0].engines[0]
    cells = [row.title, speed(ours.tokens_per_second)]
    for result in results:
        cells += [speed(result.engines[1].tokens_per_second), str(result.ratio)]
    return line([*cells, f"{ours.share_of_roof:.0%}" if ours.share_of_roof else ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--llama-bench", type=Path, metavar="PATH", help="race this program too")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="keep and reuse models here")
    parser.add_argument("--rounds", type=int, metavar="N", help="default: 7, or 4 for long turns")
    given = parser.parse_args()
    if unknown := [name for name in given.rows if name not in ROWS]:
        parser.error(f"no row is named {', '.join(unknown)}")
    against = ["llama.cpp", *filter(None, [given.llama_bench])]
    with nullcontext(given.models) if given.models else scratch_folder() as folder:
        folder.mkdir(parents=True, exist_ok=True)
        for number, name in enumerate(given.rows):
            row, started = ROWS[name], time.perf_counter()
            file = gguf_file(folder.absolute(), row.model, row.quant)
            model, rounds, options = (
                cflow.load(file),
                given.rounds or row.rounds,
                {"threads": row.threads},
            )
            results = race(
                model, against, row.work, rounds, options, gguf=file, time_generate=False
            )
            # A GGUF file does not say that its weights are random.
            origin = model.origin if row.model in CHECKPOINTS else "random"
            details = [str(replace(results[0], origin=origin))]
            details += [f"{r.engines[1].engine}: {r.engines[1].settings}" for r in results[1:]]
            if model.spec.experts:
                details.append(experts_used(model, row.work))
            details.append(f"This row took {time.perf_counter() - started:.0f} s.\n")
            print(*details, sep="\n", file=sys.stderr, flush=True)
            if not number:
                print(heading(results))
            print(table_row(row, results), flush=True)


if __name__ == "__main__":
    main()
