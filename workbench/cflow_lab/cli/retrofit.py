"""The command that gives a pretrained model a delay, and repairs it."""

from typing import Any

import cflow
from cflow.errors import require
from cflow.formats.container import MAGIC
from cflow.formats.corpus import documents_of
from cflow.formats.loading import model_named
from cflow.host.files import as_path, check_writable
from cflow.host.units import MIB
from cflow.model.hyperparameters import per_layer
from cflow.quants.formats import QUANTS
from cflow.weights.model import Model
from cflow_lab.cli.common import (
    MODEL_HELP,
    Arguments,
    add_head_quant_flag,
    chosen,
    command,
    parse_layers,
    progress_bar,
)

_SUFFIXES = (*MAGIC, ".safetensors")
_SCORED_TOKENS = 4096


def add_commands(commands: Any) -> None:
    parser = command(commands, "retrofit", retrofit)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("out", metavar="OUT", help="a .cflow, .vflow or .safetensors")
    parser.add_argument(
        "--text", default="mixed", help="to fit on: a .txt or a .jsonl (default: the bundled mixed)"
    )
    parser.add_argument("--held-out", metavar="TEXT", help="another text, to measure the KL on")
    parser.add_argument("--dense-delay", type=int, metavar="N", help="δd (default: 1)")
    parser.add_argument("--expert-delay", type=int, metavar="N", help="δe, for a mixture")
    parser.add_argument(
        "--layers",
        type=_count_or_layers,
        help="a count (default: just over half), or layers such as 12-27 or 3,5,7 (one alone: 3,)",
    )
    parser.add_argument("--max-tokens", type=int, metavar="N", help="of the text (default: 16384)")
    parser.add_argument("--wiring", choices=("delayed", "parallel"), help="default: the model's")
    parser.add_argument("--quant", choices=QUANTS, help="default: as stored")
    add_head_quant_flag(parser)


def _count_or_layers(text: str) -> int | list[int]:
    return int(text) if text.isdecimal() else parse_layers(text.removesuffix(","))


def retrofit(given: Arguments) -> None:
    """Give a pretrained model a delay in some layers, repair it, and save it."""
    out = as_path(given.out)
    require(  # now, and not after minutes of work
        out.suffix.lower() in _SUFFIXES,
        f"A model with delays cannot be saved as {out.name}. Use {', '.join(_SUFFIXES)}.",
    )
    check_writable(out)
    if given.held_out:
        documents_of(given.held_out)
    model = model_named(given.model, None, given.quant, **chosen(given, ["head_quant", "wiring"]))
    options = chosen(given, ["dense_delay", "expert_delay", "layers", "max_tokens"])
    with progress_bar("Repairing", "step") as progress:
        repaired = cflow.retrofit(model, given.text, progress=progress, **options)
    with progress_bar("Writing", "B", delay_seconds=1) as progress:
        cflow.save(repaired, out, progress=progress)
    print(f"Wrote {out}: {repaired.quant}, weights {repaired.origin}.")
    for knob in ("dense_delay", "expert_delay"):
        if getattr(repaired.spec, knob) != getattr(model.spec, knob):
            print(f"{knob} by layer: {','.join(map(str, per_layer(repaired.spec, knob)))}")
    before, after = (cflow.traffic(each.spec).path_bytes / MIB for each in (model, repaired))
    print(f"Critical path: {after:,.2f} MiB a token, from {before:,.2f} (analytic).")
    if given.held_out:
        _print_divergences(model, repaired, given.held_out)


def _print_divergences(model: Model, repaired: Model, text: str) -> None:
    spec = repaired.spec
    untouched = model.replace(dense_delay=spec.dense_delay, expert_delay=spec.expert_delay)
    context = spec.context_within(512)
    for label, changed in (("Untouched", untouched), ("Repaired", repaired)):
        with progress_bar("Scoring", "token", delay_seconds=1) as progress:
            result = cflow.divergence(
                changed, model, text, context=context, max_tokens=_SCORED_TOKENS, progress=progress
            )
        print(f"{label}: {result}")
