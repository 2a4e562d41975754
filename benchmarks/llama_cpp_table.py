"""The tables in docs/performance.md: this engine against a native llama.cpp, and against any
llama-bench program, on the same weights and in the same rounds.

The tables go to standard output as Markdown, and each race's details to standard error.
"""

import argparse
import fnmatch
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import race_waits
from race_files import CHECKPOINTS, FAMILIES, about_head, gguf_file

import cflow
from cflow.host.files import scratch_folder
from cflow.measure.bench import Benchmark, race
from cflow.measure.peers.llama_bench import BenchProgram
from cflow.measure.routing import choices, experts_touched
from cflow.measure.workload import Workload

SMALL, DENSE = "smollm2-135m", "dense-1.1b"
DECODE, PROMPT = Workload(128), Workload(512, prefill=True)
ROUTED_TOKENS = 32


@dataclass(frozen=True)
class Row:
    title: str
    model: str
    quant: str
    work: Workload | None  # None for the wait for the first token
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
# A format -> the model that is raced in it. A prompt is bound by arithmetic, which is the same in
# every layer, so its rows take only the first layers, and a fraction of the time.
FORMATS = {
    "BF16": "dense-360m",
    "F16": "dense-360m",
    "MXFP4_MOE": "moe-1.4b",
    "IQ4_XS": DENSE,
    "IQ4_NL": DENSE,
    "Q3_K_M": DENSE,
    "Q2_K": DENSE,
}
for mix, model in FORMATS.items():
    key, title = mix.lower().removesuffix("_moe"), f"{model}, {mix}"
    ROWS[f"format-{key}-decode"] = Row(title, model, mix, Workload(16))
    ROWS[f"format-{key}-prompt"] = Row(
        f"A prompt of 512: {title}, cut", f"{model}-cut", mix, PROMPT
    )
    ROWS[f"wait-{key}"] = Row(title, model, mix, None)
for key, model, mix in (
    ("q4_k_m", DENSE, "Q4_K_M"),
    ("vocabulary", "qwen3-0.6b", "Q8_0"),  # a small file with a large tokenizer is the worst case
    ("5gb", "qwen3-8b", "Q4_K_M"),
):
    ROWS[f"wait-{key}"] = Row(f"{model}, {mix}", model, mix, None)
for model, family in FAMILIES.items():
    title, mix = f"{family.title}, {family.layers} layers, {family.mix}", family.mix
    ROWS[f"family-{model}-decode"] = Row(title, model, mix, Workload(16))
    ROWS[f"family-{model}-depth"] = Row(f"{title}, depth 4,096", model, mix, Workload(16, 4096))
    ROWS[f"family-{model}-prompt"] = Row(f"A prompt of 512: {title}", model, mix, PROMPT)


def experts_used(model: cflow.Model) -> str:
    """With random weights, routing has to vary, or the experts would stay in cache. Tokens that
    chose at random would touch a known number of them, and most of that has to be reached."""
    spec, ids = model.spec, Workload(ROUTED_TOKENS).ids(model.spec.vocab_size)
    with cflow.Engine(model, context=len(ids)) as engine:
        chosen = choices(engine, ids)
    touched, experts = experts_touched(chosen), spec.layers * spec.experts
    chosen_share = experts_touched(chosen[:1]) / experts
    by_chance = experts * (1 - (1 - chosen_share) ** len(ids))
    found = f"{len(ids)} tokens chose {touched} of {experts} experts; by chance, {by_chance:.0f}."
    if touched < by_chance / 2:
        sys.exit(f"The routing of {spec.name} hardly varies. {found}")
    return found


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


def raced(
    row: Row, file: Path, program: BenchProgram | None, given: argparse.Namespace
) -> list[str]:
    """Race one row, and give the table's heading and the row's line."""
    rounds = given.rounds or row.rounds
    if row.work is None:
        cells = race_waits.race(file, row.threads, rounds)
        return [f"{line(race_waits.TITLES)}\n|---|{'--:|' * 4}---|", line([row.title, *cells])]
    model = cflow.load(file)
    results = race(
        model,
        ["llama.cpp", *filter(None, [program])],
        row.work,
        rounds,
        {"threads": row.threads},
        gguf=file,
        time_generate=False,
        program_rounds=given.program_rounds,
    )
    # A GGUF file does not say that its weights are random.
    origin = model.origin if row.model in CHECKPOINTS else "random"
    details = [str(replace(results[0], origin=origin))]
    details += [f"{r.engines[1].engine}: {r.engines[1].settings}" for r in results[1:]]
    if model.spec.experts:
        details.append(experts_used(model))
    if row.model in FAMILIES:
        details.append(about_head(row.model, model))
    print(*details, sep="\n", file=sys.stderr)
    return [heading(results), table_row(row, results)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        default=["*"],
        help=f"names, or patterns such as 'wait-*': {', '.join(ROWS)}",
    )
    parser.add_argument("--llama-bench", type=Path, metavar="PATH", help="race this program too")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="keep and reuse models here")
    parser.add_argument("--write-only", action="store_true", help="make the models, and stop")
    parser.add_argument("--rounds", type=int, metavar="N", help="default: 7, or 4 for long turns")
    parser.add_argument(
        "--program-rounds", type=int, metavar="N", help="the llama-bench runs only in the first N"
    )
    given = parser.parse_args()
    matches = {pattern: fnmatch.filter(ROWS, pattern) for pattern in given.rows}
    if unknown := [pattern for pattern, names in matches.items() if not names]:
        parser.error(f"no row is named {', '.join(unknown)}")
    if given.rounds is not None and given.rounds < 2:
        parser.error("an interval needs at least 2 rounds")
    rows = [ROWS[name] for names in matches.values() for name in names]
    program, last_heading = given.llama_bench and BenchProgram(given.llama_bench), ""
    with nullcontext(given.models) if given.models else scratch_folder() as folder:
        folder.mkdir(parents=True, exist_ok=True)
        for row in sorted(rows, key=lambda row: row.work is None):  # waits have their own table
            started = time.perf_counter()
            file = gguf_file(folder.absolute(), row.model, row.quant)
            if not given.write_only:
                titles, cells = raced(row, file, program, given)
                print(cells if titles == last_heading else f"\n{titles}\n{cells}", flush=True)
                last_heading = titles
            seconds = time.perf_counter() - started
            print(f"{row.title} took {seconds:.0f} s.\n", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
