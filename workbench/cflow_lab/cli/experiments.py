"""Commands that measure: bench, tune, machine, sweep and claims."""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
from contextlib import ExitStack, suppress
from itertools import count
from typing import TYPE_CHECKING, Any

import cflow
from cflow import CflowError
from cflow.errors import require
from cflow.formats.loading import model_named
from cflow.host.extras import how_to_install
from cflow.host.files import as_path
from cflow.measure.ratios import change
from cflow.quants.formats import all_floats
from cflow.weights.mixes import PART_QUANTS
from cflow_lab.cli.common import (
    MODEL_HELP,
    TEXT_HELP,
    Arguments,
    add_engine_flags,
    add_model_flags,
    add_part_quant_flags,
    chosen,
    command,
    engine_options,
    model_of,
    parse_bytes,
    parse_tile,
)
from cflow_lab.cli.output import note, progress_bar, show, write_csv
from cflow_lab.cli.targets import check_csv, check_output
from cflow_lab.cli.wording import as_flags

if TYPE_CHECKING:
    import pandas

    from cflow.weights.sources import Progress

_MAIN_RESULTS = (
    "storage",
    "fits",
    "beyond_trained_context",
    "total_bytes",
    "tokens_per_second",
    "hit_rate",
    "kl",
    "kl_low",
    "kl_high",
    "same_argmax",
    "perplexity",
    "l1",
    "l2",
    "l3",
    "validation_loss",
    "path_bytes",
    "basis",
    "error",
)


def add_commands(commands: Any) -> None:
    parser = command(commands, "bench", bench)
    add_model_flags(parser)
    parser.add_argument(
        "--against",
        metavar="ENGINE",
        help="take turns with it, on the same weights: llama.cpp, transformers, or the path of a "
        "llama-bench program",
    )
    parser.add_argument("--tokens", type=int, metavar="N", help="in a round (default: 128)")
    parser.add_argument("--depth", type=int, metavar="N", help="tokens already in the context")
    parser.add_argument("--prefill", action="store_true", help="read the tokens as one prompt")
    parser.add_argument("--rounds", type=int, metavar="N")
    add_engine_flags(parser, without=["context"])

    parser = command(commands, "tune", tune)
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="default: random weights in SmolLM2-135M's shape"
    )
    parser.add_argument("--quant", help="default: q4_0, unless the model is quantised already")
    add_part_quant_flags(parser)
    parser.add_argument("--threads", type=int, metavar="N")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each candidate")

    command(commands, "machine", machine)

    parser = command(commands, "sweep", sweep)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "grid",
        nargs="+",
        type=_parse_axis,
        metavar="NAME=A,B",
        help="such as size=paper top_k=1,2,4 tile=128x256,row_major skip_layers=[],[2,3]",
    )
    parser.add_argument(
        "--measure",
        choices=("speed", "quality", "predict", "misses", "fit", "training"),
        default="speed",
    )
    parser.add_argument("--text", help=f"for quality: {TEXT_HELP}")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="each point is saved here, and a second run resumes (default: sweep.jsonl, or "
        "sweep-2.jsonl and so on if that holds another sweep)",
    )
    parser.add_argument("--csv", metavar="FILE", help="also write the table here")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="of a Dask cluster")

    parser = command(commands, "claims", claims)
    parser.add_argument("--quick", action="store_true", help="smaller models and shorter turns")


def bench(given: Arguments) -> None:
    """Time a model beside this computer's memory roof."""
    work = chosen(given, ["against", "tokens", "depth", "prefill", "rounds"])
    result = cflow.bench(model_of(given), **work, **engine_options(given))
    show(given, result, result.to_json())


def tune(given: Arguments) -> None:
    """Find the fastest tile, prefetch distance and read streams on this computer."""
    from cflow.studies import small_studies

    if given.model:
        model = model_named(given.model, None, None)
    else:
        model = cflow.random_model(small_studies.tuned_by_default(), quant=given.quant or "q4_0")
    quant = given.quant or ("q4_0" if all_floats(model.quant) else None)
    model = model.replace(quant=quant, **chosen(given, PART_QUANTS))
    with progress_bar("Tuning", " candidates") as progress:
        result = small_studies.tune(
            model, seconds=given.seconds, progress=progress, **chosen(given, ["threads"])
        )
    trials = [
        {"options": options, "speed_ratio": dataclasses.asdict(ratio), "change": change(ratio)}
        for options, ratio in result.trials
    ]
    data = {"defaults": result.defaults, "trials": trials, "best": result.best}
    show(given, f"{result}\nAs flags: {as_flags(result.best)}", data)


def machine(given: Arguments) -> None:
    """Measure this computer: caches, cliffs, peaks, kernels and disk."""
    report = cflow.measure_machine()
    show(given, report, dataclasses.asdict(report))


def sweep(given: Arguments) -> None:
    """Run a grid of settings, for speed, quality, predicted speed, misses, fit or training."""
    grid = dict(given.grid)
    require(
        len(grid) == len(given.grid),
        "A setting is given twice. Give all its values at once, as in threads=1,2.",
    )
    with ExitStack() as stack:
        client = stack.enter_context(_connect(given.scheduler)) if given.scheduler else None
        progress = stack.enter_context(progress_bar("Sweeping", " points"))
        table, out = _sweep_into_file(given, client, progress)
    write_csv(given, table)
    shown = [name for name in dict.fromkeys((*grid, *_MAIN_RESULTS)) if name in table]
    text = table[shown].to_string(index=False, na_rep="")
    ending = f"All columns are in {out}. --csv and --json give them too."
    show(given, f"{text}\n{ending}", table.to_dict("records"))
    if given.json and not given.out:
        note(f"the rows are saved in {out}.")


def _sweep_into_file(
    given: Arguments, client: Any, progress: Progress
) -> tuple[pandas.DataFrame, str]:
    """The table, and the file of its rows. Without --out, that is the first of sweep.jsonl,
    sweep-2.jsonl and so on that is new, or that this sweep can resume."""
    started = False

    def report(done: int, total: int) -> None:
        nonlocal started
        started = True  # a sweep first reports once it has accepted its file
        progress(done, total)

    options = chosen(given, ["measure", "text"])
    options |= {"client": client, "progress": report}
    numbered = (f"sweep-{number}.jsonl" for number in count(2))
    out = given.out or "sweep.jsonl"
    while True:
        check_csv(given, rows=out)
        try:
            path = check_output(given, out)
            return cflow.sweep(given.model, dict(given.grid), out=path, **options), out
        except CflowError:
            if given.out or started or not as_path(out).exists():
                raise
        out = next(numbered)


def claims(given: Arguments) -> None:
    """Test the paper's claims on this computer."""
    with progress_bar("Testing", " claims", delay_seconds=1) as progress:
        card = cflow.claims(quick=given.quick, progress=progress)
    show(given, card, card.to_json())


def _parse_axis(text: str) -> tuple[str, list[Any]]:
    name, _, values = text.partition("=")
    name = name.replace("-", "_")
    if not name or not values:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form top_k=1,2,4.")

    def value_of(word: str) -> Any:
        if name.endswith("_bytes") and word.lower() != "null":
            return parse_bytes(word)
        with suppress(ValueError):
            return json.loads(word.lower())
        return parse_tile(word) if name == "tile" else word

    words = re.split(r",(?![^\[]*\])", values)  # a comma inside brackets belongs to one value
    return name, [value_of(word.strip()) for word in words]


def _connect(address: str) -> Any:
    try:
        from distributed import Client

        return Client(address, timeout=10)
    except ImportError:
        raise CflowError(f"A cluster needs Dask. {how_to_install('Dask')}") from None
    except (OSError, ValueError) as error:
        raise CflowError(f"No Dask scheduler answers at {address}: {error}") from None
