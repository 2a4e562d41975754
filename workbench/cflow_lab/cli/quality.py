"""Commands that say what a change to a model costs: divergence and sensitivity."""

import dataclasses
import math
from argparse import ArgumentParser
from typing import Any

import cflow
from cflow.errors import require
from cflow.formats.loading import model_named
from cflow.host.files import as_path, check_writable, replacing
from cflow.model.hyperparameters import PER_LAYER_KNOBS
from cflow.quants.formats import QUANTS
from cflow.weights.model import Model
from cflow_lab.cli.common import (
    MODEL_HELP,
    MODEL_KNOBS,
    TEXT_HELP,
    Arguments,
    add_engine_flags,
    add_head_quant_flag,
    add_model_flags,
    chosen,
    command,
    engine_options,
    model_of,
    parse_layers,
    print_json,
    progress_bar,
)


def add_commands(commands: Any) -> None:
    parser = command(commands, "divergence", divergence)
    add_model_flags(parser)
    group = parser.add_argument_group("the reference")
    group.add_argument("--reference", metavar="MODEL", help="default: MODEL, unchanged")
    group.add_argument("--reference-quant", choices=QUANTS, help="default: as stored")
    _scoring_flags(parser)

    parser = command(commands, "sensitivity", sensitivity)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--quant", choices=QUANTS, help="default: as stored")
    add_head_quant_flag(parser)
    group = parser.add_argument_group("the change that each layer gets in turn")
    for knob in PER_LAYER_KNOBS:
        group.add_argument(f"--{knob.replace('_', '-')}", type=int, metavar="N")
    group.add_argument("--skip-layers", action="store_true", help="leave the layer out")
    group.add_argument(
        "--layers", type=parse_layers, metavar="2,5-7", help="those to try (default: all)"
    )
    parser.add_argument("--csv", metavar="FILE", help="also write the table here")
    _scoring_flags(parser)


def _scoring_flags(parser: ArgumentParser) -> None:
    parser.add_argument("text", metavar="TEXT", help=TEXT_HELP)
    parser.add_argument(
        "--context", type=int, metavar="N", help="tokens in a window (default: 1024)"
    )
    parser.add_argument("--max-tokens", type=int, metavar="N", help="default: all of the text")
    parser.add_argument("--json", action="store_true")
    add_engine_flags(parser, without=["context", "sequences"])


def divergence(given: Arguments) -> None:
    """Measure how far a changed model's predictions are from the original's."""
    model, reference = _model_and_reference(given)
    with progress_bar("Scoring", " tokens", delay_seconds=1) as progress:
        result = cflow.divergence(
            model,
            reference,
            given.text,
            progress=progress,
            **chosen(given, ["max_tokens"]),
            **engine_options(given),
        )
    if given.json:
        print_json(_finite(dataclasses.asdict(result)))
    else:
        print(result)


def _model_and_reference(given: Arguments) -> tuple[Model, Model]:
    require(
        given.reference or chosen(given, ["quant", "head_quant", "reference_quant", *MODEL_KNOBS]),
        "The model would be compared with itself. Change it, as with --dense-delay 1 or --quant "
        "q4_0, or give a --reference.",
    )
    if given.reference:
        return model_of(given), model_named(given.reference, None, given.reference_quant)
    reference = model_named(given.model, given.size, given.reference_quant)
    if given.quant != given.reference_quant:
        return model_of(given), reference
    # The two share one copy of the weights.
    return reference.replace(**chosen(given, ["head_quant", *MODEL_KNOBS])), reference


def sensitivity(given: Arguments) -> None:
    """Measure the divergence that comes of changing each layer alone."""
    if given.csv:
        check_writable(as_path(given.csv))
    model = model_named(given.model, None, given.quant, **chosen(given, ["head_quant"]))
    with progress_bar("Scoring", " tokens", delay_seconds=1) as progress:
        table = cflow.sensitivity(
            model,
            given.text,
            progress=progress,
            **chosen(given, [*PER_LAYER_KNOBS, "skip_layers", "layers", "max_tokens"]),
            **engine_options(given),
        )
    if given.csv:
        with replacing(as_path(given.csv)) as partial:
            table.to_csv(partial, index=False)
    if given.json:
        print_json([_finite(row) for row in table.to_dict("records")])
        return
    shown = table[["layer", "kl", "low", "high", "same_argmax", "perplexity"]]
    print(shown.to_string(index=False, float_format="{:.4g}".format))
    print(
        f"Measured on {table.tokens[0]:,} tokens. The KL is in nats, and low to high is its 95% "
        f"interval. Unchanged, the perplexity is {table.reference_perplexity[0]:,.2f}."
    )


def _finite(figures: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, so an interval without an upper end has null there."""
    return {name: None if value == math.inf else value for name, value in figures.items()}
