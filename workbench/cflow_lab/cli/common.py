"""Flags that several commands share."""

import argparse
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from cflow import CflowError, Model, ModelSpec
from cflow.formats.loading import model_named
from cflow.host.units import parse_size
from cflow.model.hyperparameters import MODEL_KNOBS, ROUTINGS
from cflow.model.presets import SIZES
from cflow.quants.formats import QUANTS, general_quants
from cflow.runtime.options import OPTIONS, Option
from cflow.weights.mixes import MIXES, PART_QUANTS, quant_named
from cflow.weights.tiles import ROW_MAJOR, Tile
from cflow_lab.session import layers
from cflow_lab.session.tile_size import typed_tile

Arguments = argparse.Namespace
MODEL_HELP = (
    "a shipped checkpoint's name, a hub id, a folder, a .cflow, .vflow, .gguf or .safetensors, "
    "or a config.json"
)
QUANT_HELP = f"a format: {', '.join(QUANTS)}; or a GGUF mix: {', '.join(MIXES)}"
TEXT_HELP = "a .txt (documents may end in <|endoftext|>), a .jsonl, or the bundled mixed or stories"


def command(
    commands: Any, name: str, run: Callable[[Arguments], int | None]
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=run, parser=parser)
    return parser


def flag_of(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def parse_bytes(text: str) -> int:
    try:
        return parse_size(text)
    except CflowError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_quant(text: str) -> str:
    try:
        return quant_named(text)
    except CflowError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_tile(text: str) -> Tile:
    tile = typed_tile(text)
    if isinstance(tile, str) and tile != ROW_MAJOR:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a tile. Write it as 128x256, or row_major."
        )
    return tile


def parse_per_layer(text: str, kind: type[float] = int) -> float | list[float]:
    try:
        numbers = [kind(word) for word in text.strip("[] ").split(",")]
    except ValueError:
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither {noun}, nor one for each layer, as in 0,0,1,1."
        ) from None
    return numbers if len(numbers) > 1 else numbers[0]


def parse_layers(text: str) -> list[int]:
    """The layers in a text such as 2,5-7. Both ends of a range are included."""
    with suppress(CflowError):
        if numbers := layers.parse_layers("layers", text.strip("[] ")):
            return list(numbers)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a list of layers. Write it as 2,5-7. The first layer is 0."
    )


def add_model_flags(parser: argparse.ArgumentParser, *, quant: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    group = parser.add_argument_group("the model")
    group.add_argument(
        "--size", choices=SIZES, help="take MODEL as a preset of this size, untrained"
    )
    if quant:
        add_quant_flags(group)
    add_knob_flags(group)


def add_knob_flags(group: Any) -> None:
    for flag, meaning in (
        ("--dense-delay", "δd, in layers: one number, or one for each layer, as in 0,0,1,1"),
        ("--expert-delay", "δe, likewise"),
        ("--top-k", "experts per token, likewise"),
        ("--on-time-experts", "how many of the strongest experts ignore δe, likewise"),
    ):
        group.add_argument(flag, type=parse_per_layer, metavar="N", help=meaning)
    group.add_argument(
        "--cache-bias",
        type=partial(parse_per_layer, kind=float),
        metavar="0.2",
        help="how much the router prefers cached experts, from 0 to 1, likewise",
    )
    group.add_argument(
        "--cached-experts",
        type=int,
        metavar="N",
        help="how many of a layer's experts count as cached, for that bias (default: half)",
    )
    group.add_argument(
        "--skip-layers", type=parse_layers, metavar="2,5-7", help="the layers to leave out"
    )
    group.add_argument("--routing", choices=ROUTINGS, help="what the experts read")
    group.add_argument(
        "--wiring", choices=ModelSpec.wiring_names(), help="how the blocks are connected"
    )


def add_quant_flags(group: Any) -> None:
    group.add_argument("--quant", type=parse_quant, help=f"{QUANT_HELP} (default: as stored)")
    add_part_quant_flags(group)


def add_part_quant_flags(parser: Any) -> None:
    choices = general_quants()
    parser.add_argument(
        "--head-quant",
        choices=choices,
        help="for the output head (default: as the rest, but q8_0 when an imported model is "
        "rounded below 8 bits)",
    )
    parser.add_argument(
        "--expert-quant", choices=choices, help="for the routed experts (default: as the rest)"
    )


def add_engine_flags(parser: argparse.ArgumentParser, *, without: Collection[str] = ()) -> None:
    """A flag for each of the Engine's options, except those that the command sets itself."""
    main = parser.add_argument_group("the engine")
    studies = parser.add_argument_group("the engine, for single studies")
    for name, option in OPTIONS.items():
        if name not in without:
            group = studies if option.study else main
            group.add_argument(
                flag_of(name), default=None, help=option.help, **_parsing(name, option)
            )


def _parsing(name: str, option: Option) -> dict[str, Any]:
    if name == "tile":
        return {"type": parse_tile, "metavar": "128x256"}
    if name.endswith("_bytes"):
        return {"type": parse_bytes, "metavar": "SIZE"}
    if isinstance(option.default, bool):
        return {"action": argparse.BooleanOptionalAction}
    if isinstance(option.values, tuple):
        return {"type": type(option.values[0]), "choices": option.values}
    if isinstance(option.values, range):
        return {"type": int, "metavar": "N"}
    if isinstance(option.default, str):
        return {"metavar": "NAME"}
    return {"type": float, "metavar": "NUMBER"}


def chosen(given: Arguments, names: Iterable[str]) -> dict[str, Any]:
    """The flags that were given, so that the defaults stay those of the Python functions."""
    return {name: getattr(given, name) for name in names if getattr(given, name) is not None}


def model_of(given: Arguments) -> Model:
    return model_named(
        given.model, given.size, given.quant, **chosen(given, [*PART_QUANTS, *MODEL_KNOBS])
    )


def engine_options(given: Arguments) -> dict[str, Any]:
    return chosen(given, (name for name in OPTIONS if name in given))
