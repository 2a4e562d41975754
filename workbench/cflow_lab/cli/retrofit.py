"""The command that gives a pretrained model a delay, and repairs it."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import cflow
from cflow import Model
from cflow.errors import require
from cflow.formats.loading import model_named
from cflow.formats.saving import check_target
from cflow.host.units import MIB
from cflow.model.hyperparameters import per_layer
from cflow.text.corpus import documents_of
from cflow.weights.mixes import PART_QUANTS
from cflow_lab.cli.common import (
    MODEL_HELP,
    Arguments,
    add_quant_flags,
    chosen,
    command,
    parse_layers,
)
from cflow_lab.cli.output import progress_bar, show
from cflow_lab.cli.targets import check_output

if TYPE_CHECKING:
    from cflow.measure.divergence import Divergence


_SUFFIXES = (".cflow", ".vflow", ".safetensors")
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
    add_quant_flags(parser)


def _count_or_layers(text: str) -> int | list[int]:
    return int(text) if text.isdecimal() else parse_layers(text.removesuffix(","))


def retrofit(given: Arguments) -> None:
    """Give a pretrained model a delay in some layers, repair it, and save it."""
    out = check_output(given, given.out)
    require(  # now, and not after minutes of work
        out.suffix.lower() in _SUFFIXES,
        f"A model with delays cannot be saved as {out.name}. Use {', '.join(_SUFFIXES)}.",
    )
    check_target(None, out)  # before a download
    if given.held_out:
        documents_of(given.held_out)
    model = model_named(given.model, None, given.quant, **chosen(given, [*PART_QUANTS, "wiring"]))
    check_target(model, out)
    options = chosen(given, ["dense_delay", "expert_delay", "layers", "max_tokens"])
    with progress_bar("Repairing", "step") as progress:
        repaired = cflow.retrofit(model, given.text, progress=progress, **options)
    with progress_bar("Writing", "B", delay_seconds=1) as progress:
        cflow.save(repaired, out, progress=progress)
    _report(given, model, repaired)


def _report(given: Arguments, model: Model, repaired: Model) -> None:
    lines = [f"Wrote {given.out}: {repaired.quant}, weights {repaired.origin}."]
    data: dict[str, Any] = {"out": given.out, "quant": repaired.quant, "origin": repaired.origin}
    for knob in ("dense_delay", "expert_delay"):
        data[knob] = per_layer(repaired.spec, knob)
        if data[knob] != per_layer(model.spec, knob):
            lines.append(f"{knob} by layer: {','.join(map(str, data[knob]))}")
    before, after = (cflow.traffic(each.spec).path_bytes for each in (model, repaired))
    data |= {"path_bytes": after, "original_path_bytes": before}
    lines.append(
        f"Critical path: {after / MIB:,.2f} MiB a token, from {before / MIB:,.2f} (analytic)."
    )
    if given.held_out:
        spec = repaired.spec
        untouched = model.replace(dense_delay=spec.dense_delay, expert_delay=spec.expert_delay)
        for label, changed in (("untouched", untouched), ("repaired", repaired)):
            result = _divergence(changed, model, given.held_out)
            data[label] = dataclasses.asdict(result)
            lines.append(f"{label.capitalize()}: {result}")
    show(given, "\n".join(lines), data)


def _divergence(changed: Model, model: Model, text: str) -> Divergence:
    context = changed.spec.context_within(512)
    with progress_bar("Scoring", "token", delay_seconds=1) as progress:
        return cflow.divergence(
            changed, model, text, context=context, max_tokens=_SCORED_TOKENS, progress=progress
        )
