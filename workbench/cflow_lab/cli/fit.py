"""The command that asks whether a model fits a machine."""

import dataclasses
from typing import Any

import cflow
from cflow.analysis.beliefs import GUESS_RATE
from cflow.analysis.placement import Fit, about_engine
from cflow.errors import require
from cflow.host.units import GIB
from cflow.model.hyperparameters import MODEL_KNOBS
from cflow.model.presets import SIZES
from cflow.weights.mixes import PART_QUANTS
from cflow_lab.cli.common import (
    MODEL_HELP,
    Arguments,
    add_knob_flags,
    add_part_quant_flags,
    chosen,
    command,
    parse_bytes,
)
from cflow_lab.cli.output import show
from cflow_lab.cli.wording import as_flags, reworded

_DATA_SHEET = ("cores", "ghz", "ram_gb", "memory", "channels")
_DATA_SHEET_SPEEDS = ("memory_gb_per_second", "disk_gb_per_second")


def add_commands(commands: Any) -> None:
    parser = command(commands, "fit", fit)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--size", choices=SIZES, help="take MODEL as a preset of this size")
    parser.add_argument(
        "--quant", help="such as q8_0, or a GGUF mix such as Q4_K_M (default: as it would load)"
    )
    add_part_quant_flags(parser)
    parser.add_argument(
        "--context",
        type=int,
        metavar="N",
        help="in tokens (default: 2048, or the trained length if that is less)",
    )
    parser.add_argument("--prompt-tokens", type=int, metavar="N", help="default: the context")
    parser.add_argument("--kv-cache", metavar="FORMAT", help="float (the default) or int8")
    parser.add_argument("--threads", type=int, metavar="N")
    parser.add_argument(
        "--machine",
        metavar="FILE",
        help="as `cflow-lab machine --json` writes it, or a name (default: this computer)",
    )
    add_knob_flags(parser.add_argument_group("changes to the model"))
    disk = parser.add_argument_group("for a mixture with its experts on disk")
    disk.add_argument(
        "--expert-cache-bytes",
        type=parse_bytes,
        metavar="SIZE",
        help="default: the RAM that is left",
    )
    disk.add_argument("--lookahead", type=int, metavar="N", help="in layers (default: 0)")
    disk.add_argument(
        "--hit-rate",
        type=float,
        metavar="SHARE",
        help="of the cache, from 0 to 1 (default: a range, from random routing to trained)",
    )
    disk.add_argument(
        "--guess-rate",
        type=float,
        metavar="SHARE",
        help=f"of lookahead's reads that is right (default: {GUESS_RATE})",
    )
    sheet = parser.add_argument_group(
        "or a machine by its data sheet",
        "--ram-gb or --cores alone means this computer, with that much RAM or so many cores.",
    )
    sheet.add_argument("--cores", type=int, metavar="N", help="performance cores, not threads")
    sheet.add_argument("--ghz", type=float, metavar="NUMBER")
    sheet.add_argument(
        "--ram-gb", type=_parse_gib, metavar="SIZE", help="a plain number is in GiB, as RAM is sold"
    )
    sheet.add_argument("--memory", metavar="DDR4-3200", help="its type and speed")
    sheet.add_argument("--channels", type=int, metavar="N", help="of 64 bits each (default: 2)")
    sheet.add_argument(
        "--memory-gb-per-second", type=float, metavar="NUMBER", help="instead of --memory"
    )
    sheet.add_argument("--disk-gb-per-second", type=float, metavar="NUMBER", help="default: 2")


def _parse_gib(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return parse_bytes(text) / GIB


def fit(given: Arguments) -> None:
    """Say whether a model fits a machine, and how fast it would run. No weights are downloaded."""
    numbers = chosen(given, [*_DATA_SHEET, *_DATA_SHEET_SPEEDS])
    require(not (numbers and given.machine), "Give --machine or a data sheet, but not both.")
    machine = cflow.machine(given.machine, **numbers)
    source = cflow.preset(given.model, size=given.size) if given.size else given.model
    options = chosen(given, ["quant", *PART_QUANTS, "context", "prompt_tokens", "threads"])
    options |= chosen(given, ["expert_cache_bytes", "lookahead", "hit_rate", "guess_rate"])
    options |= chosen(given, ["kv_cache", *MODEL_KNOBS])
    answer = cflow.fit(source, machine=machine, **options)
    show(given, _for_the_shell(answer, given), answer.to_json())


def _for_the_shell(answer: Fit, given: Arguments) -> Fit:
    """The same answer, whose sentences name flags where they named Python's keywords and calls."""
    options = answer.on_disk.engine_options if answer.on_disk else {}
    sentences = (
        f"With its experts on disk, it is `cflow-lab generate` with {as_flags(options)}."
        if sentence == about_engine(options)
        else reworded(sentence, given)
        for sentence in answer.assumptions
    )
    return dataclasses.replace(answer, assumptions=tuple(sentences))
