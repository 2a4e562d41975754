"""The `cflow-lab` command."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from cflow import CflowError
from cflow_lab.cli import (
    copies,
    demo,
    evaluation,
    experiments,
    fit,
    generating,
    lab,
    models,
    recommend,
    retrofit,
    training,
)
from cflow_lab.cli.output import note
from cflow_lab.cli.wording import reworded


def main(arguments: Sequence[str] | None = None) -> int:
    # A pipe on Windows has an encoding such as cp1252, with no δ. Help is printed while parsing.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    parser = argparse.ArgumentParser(
        prog="cflow-lab",
        description=(
            "See the memory wall on this CPU. With no command, it opens the workbench in "
            "JupyterLab."
        ),
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("cflow-lab"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    on_models = generating, models, copies, training, evaluation, retrofit, fit, recommend
    for module in (lab, demo, *on_models, experiments):
        module.add_commands(commands)
    given = parser.parse_args((sys.argv[1:] if arguments is None else arguments) or ["lab"])
    if not hasattr(given, "run"):
        parser.error("give a command, or no arguments at all")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(reworded(message, given))
            return given.run(given) or 0
    except CflowError as error:
        print(f"Error: {reworded(error, given)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
