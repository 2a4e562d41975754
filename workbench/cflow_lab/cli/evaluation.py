"""Commands that score a model on a text: perplexity, divergence and sensitivity."""

import dataclasses
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any

import cflow
from cflow import Model
from cflow.errors import require
from cflow.formats.loading import model_named
from cflow.model.hyperparameters import MODEL_KNOBS, PER_LAYER_KNOBS
from cflow.weights.mixes import PART_QUANTS
from cflow_lab.cli.common import (
    MODEL_HELP,
    TEXT_HELP,
    Arguments,
    add_engine_flags,
    add_model_flags,
    add_quant_flags,
    chosen,
    command,
    engine_options,
    flag_of,
    model_of,
    parse_layers,
    parse_quant,
)
from cflow_lab.cli.output import progress_bar, show, write_csv
from cflow_lab.cli.targets import check_csv


def add_commands(commands: Any) -> None:
    parser = command(commands, "perplexity", perplexity)
    add_model_flags(parser)
    _scoring_flags(parser)

    parser = command(commands, "divergence", divergence)
    add_model_flags(parser)
    group = parser.add_argument_group("the reference")
    group.add_argument("--reference", metavar="MODEL", help="default: MODEL, unchanged")
    group.add_argument("--reference-quant", type=parse_quant, help="default: as stored")
    _scoring_flags(parser)

    parser = command(commands, "sensitivity", sensitivity)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_quant_flags(parser)
    group = parser.add_argument_group("the change that each layer gets in turn")
    for knob in PER_LAYER_KNOBS:
        group.add_argument(flag_of(knob), type=int, metavar="N")
    group.add_argument("--cache-bias", type=float, metavar="0.2")
    group.add_argument("--skip-layers", action="store_true", help="leave the layer out")
    group.add_argument(
        "--layers", type=parse_layers, metavar="2,5-7", help="those to try (default: all)"
    )
    parser.add_argument("--csv", metavar="FILE", help="also write the table here")
    _scoring_flags(parser)


def _scoring_flags(parser: ArgumentParser) -> None:
    parser.add_argument("text", metavar="TEXT", help=TEXT_HELP)
    parser.add_argument(
        "--context",
        type=int,
        metavar="N",
        help="tokens in a window (default: 1024, or the trained length if that is less)",
    )
    parser.add_argument("--max-tokens", type=int, metavar="N", help="default: all of the text")
    add_engine_flags(parser, without=["context", "sequences"])


def _scored(given: Arguments, score: Callable[..., Any], *models: Model, **changes: Any) -> Any:
    """What `score` gives for the models, on the command's text and with its flags."""
    options = changes | chosen(given, ["max_tokens"]) | engine_options(given)
    with progress_bar("Scoring", " tokens", delay_seconds=1) as progress:
        return score(*models, given.text, progress=progress, **options)


def perplexity(given: Arguments) -> None:
    """Measure how well a model predicts a text."""
    result = _scored(given, cflow.perplexity, model_of(given))
    show(given, result, result.to_json())


def divergence(given: Arguments) -> None:
    """Measure how far a changed model's predictions are from the original's."""
    result = _scored(given, cflow.divergence, *_model_and_reference(given))
    show(given, result, dataclasses.asdict(result))


def _model_and_reference(given: Arguments) -> tuple[Model, Model]:
    require(
        given.reference or chosen(given, ["quant", *PART_QUANTS, "reference_quant", *MODEL_KNOBS]),
        "The model would be compared with itself. Change it, as with --dense-delay 1 or --quant "
        "q4_0, or give a --reference.",
    )
    if given.reference:
        return model_of(given), model_named(given.reference, None, given.reference_quant)
    reference = model_named(given.model, given.size, given.reference_quant)
    if given.quant != given.reference_quant:
        return model_of(given), reference
    # The two share one copy of the weights.
    return reference.replace(**chosen(given, [*PART_QUANTS, *MODEL_KNOBS])), reference


def sensitivity(given: Arguments) -> None:
    """Measure the divergence that comes of changing each layer alone."""
    check_csv(given)
    model = model_named(given.model, None, given.quant, **chosen(given, PART_QUANTS))
    changes = chosen(given, [*PER_LAYER_KNOBS, "cache_bias", "skip_layers", "layers"])
    table = _scored(given, cflow.sensitivity, model, **changes)
    write_csv(given, table)
    shown = table[["layer", "kl", "low", "high", "same_argmax", "perplexity"]]
    text = shown.to_string(index=False, float_format="{:.4g}".format) + (
        f"\nMeasured on {table.tokens[0]:,} tokens. The KL is in nats, and low to high is its 95% "
        f"interval. Unchanged, the perplexity is {table.reference_perplexity[0]:,.2f}."
    )
    show(given, text, table.to_dict("records"))
