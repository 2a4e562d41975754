"""The command that trains a model, or continues its training."""

import dataclasses
import os
import sys
from typing import Any

import cflow
from cflow import Model
from cflow.errors import require
from cflow.formats.loading import is_config, spec_named
from cflow.host.files import as_path
from cflow.model.hyperparameters import MODEL_KNOBS
from cflow.training.settings import FINE_TUNING, TrainingSettings, TrainingStep
from cflow_lab.cli.common import (
    TEXT_HELP,
    Arguments,
    add_model_flags,
    chosen,
    command,
    flag_of,
    parse_bytes,
)
from cflow_lab.cli.output import note, show
from cflow_lab.cli.targets import check_output


def add_commands(commands: Any) -> None:
    parser = command(commands, "train", train)
    add_model_flags(parser, quant=False)
    parser.add_argument(
        "--continue",
        dest="continues",
        action="store_true",
        help="start from MODEL's weights and keep its tokenizer (default: start from scratch)",
    )
    parser.add_argument(
        "--teacher", metavar="MODEL", help="learn this model's predictions, not the text's tokens"
    )
    parser.add_argument(
        "--tensors",
        action="append",
        metavar="PATTERN",
        help="with --continue, train only these, such as 'dense.1[2-9].*'; may be repeated",
    )
    parser.add_argument(
        "--corpus",
        default="tinystories",
        help=f"tinystories (default), sampled (offline), or {TEXT_HELP}",
    )
    parser.add_argument("--validation", metavar="TEXT", help="default: the last 3%% of the corpus")
    parser.add_argument(
        "--out",
        help="the checkpoint, which a second run resumes (default: runs/NAME.safetensors, "
        "or runs/NAME-continued.safetensors)",
    )
    parser.add_argument(
        "--limit-bytes",
        type=parse_bytes,
        metavar="SIZE",
        help="of the corpus (default: all of a file, or 20 MB of tinystories)",
    )
    for field in dataclasses.fields(TrainingSettings):
        tuning = getattr(FINE_TUNING, field.name)
        other = "" if tuning == field.default else f", or {tuning} with --continue"
        parser.add_argument(
            flag_of(field.name),
            type=type(field.default),
            help=f"default: {field.default}{other}",
        )


def train(given: Arguments) -> None:
    """Train MODEL from scratch, or --continue from its weights. Ctrl-C saves; a rerun resumes."""
    from tqdm import tqdm

    start = _start_of_training(given)
    name = f"{start.spec.name}-continued" if isinstance(start, Model) else start.name
    out = given.out or f"runs/{as_path(name).name}.safetensors"
    check_output(given, out)
    options = chosen(
        given,
        [
            "tensors",
            "validation",
            "limit_bytes",
            *(field.name for field in dataclasses.fields(TrainingSettings)),
        ],
    )
    if given.teacher is not None:
        options["teacher"] = cflow.load(given.teacher)
    loss_name = "KL from the teacher" if given.teacher else "loss"
    leader = os.environ.get("RANK", "0") == "0"  # under torchrun, one process does the talking
    if leader and given.teacher and not given.continues:
        note("without --continue, the student starts from random weights.")
    with tqdm(desc="Training", unit=" steps", disable=not (leader and sys.stderr.isatty())) as bar:

        def report(step: TrainingStep) -> None:
            if bar.total is None:
                bar.total = step.steps
                bar.n = step.step - 1
                bar.initial = step.step - 1
            bar.set_postfix(loss=f"{step.loss:.3f}", refresh=False)
            bar.update()
            if step.validation_loss is not None:
                line = f"step {step.step}: validation {loss_name} {step.validation_loss:.4f}"
                bar.write(line, file=sys.stderr if given.json else sys.stdout)

        training = cflow.train(start, given.corpus, out, on_step=report, **options).card.training
    if leader:
        steps = TrainingSettings(training["tokens"], training["batch"], training["sequence"]).steps
        ending = "" if training["step"] == steps else " The same command resumes it."
        text = f"Saved {out} after {training['step']} of {steps} steps.{ending}"
        show(given, text, {"out": out, "steps": steps, **training})


def _start_of_training(given: Arguments) -> Model | cflow.ModelSpec:
    knobs = chosen(given, MODEL_KNOBS)
    if not given.continues:
        require(
            not given.tensors, "--tensors would leave the other tensors random. Add --continue."
        )
        return spec_named(given.model, given.size, **knobs)
    require(
        not given.size and not is_config(given.model),
        "--continue needs trained weights, which a preset with --size or a config does not have. "
        "Name a model, or leave --continue out.",
    )
    return cflow.load(given.model, **knobs)
