"""Commands on one model: convert and inspect."""

import dataclasses
from typing import Any

import cflow
from cflow.errors import require
from cflow.formats.container import MAGIC, open_container
from cflow.formats.loading import is_config
from cflow.formats.saving import check_target
from cflow.host.files import as_path
from cflow.model.hyperparameters import settings_of
from cflow.weights.tiles import tile_name
from cflow_lab.cli.common import (
    MODEL_HELP,
    TEXT_HELP,
    Arguments,
    add_model_flags,
    chosen,
    command,
    model_of,
    parse_tile,
)
from cflow_lab.cli.output import progress_bar, show
from cflow_lab.cli.targets import check_output


def add_commands(commands: Any) -> None:
    parser = command(commands, "convert", convert)
    add_model_flags(parser)
    parser.add_argument("out", metavar="OUT", help="a .cflow, .vflow, .safetensors or .gguf")
    parser.add_argument("--tile", type=parse_tile, help="such as 128x256, or row_major")
    parser.add_argument(
        "--calibrate", metavar="TEXT", help=f"choose Q4_0 scales on this text: {TEXT_HELP}"
    )
    parser.add_argument(
        "--inexact-tokens",
        action="store_true",
        help="write a .gguf even if llama.cpp would read or write some texts in other tokens",
    )
    command(commands, "inspect", inspect).add_argument("file", metavar="FILE", help=MODEL_HELP)


def convert(given: Arguments) -> None:
    """Write a model as a .cflow, a .vflow or a .gguf, one tensor at a time, or as a checkpoint."""
    out = check_output(given, given.out)
    check_target(None, out)  # before a download
    head = chosen(given, ["head_quant"])
    if given.calibrate:
        require(given.quant in (None, "q4_0"), "--calibrate makes Q4_0 weights. Leave --quant out.")
        require(not given.expert_quant, "--calibrate makes Q4_0 experts. Leave --expert-quant out.")
        given.quant = given.head_quant = None
    model = model_of(given)
    check_target(model, out)
    if given.calibrate:
        with progress_bar("Calibrating", " tokens") as progress:
            model = cflow.calibrate(model, given.calibrate, progress=progress, **head)
    with progress_bar("Writing", "B") as progress:
        tile, exact = chosen(given, ["tile"]), not given.inexact_tokens
        cflow.save(model, given.out, exact_tokens=exact, progress=progress, **tile)
    written = cflow.load(given.out).quant  # row-major stores some formats as Q8_0
    file_bytes = out.stat().st_size
    text = f"Wrote {given.out}: {file_bytes / 1e6:,.1f} MB, {written}."
    show(given, text, {"out": given.out, "file_bytes": file_bytes, "quant": written})


def inspect(given: Arguments) -> None:
    """Describe a model, and verify the checksums of a .cflow or .vflow."""
    path = as_path(given.file)
    model = None
    facts = {}  # in words
    data: dict[str, Any] = {}
    if path.suffix.lower() in MAGIC:
        with progress_bar("Verifying", "B", delay_seconds=1) as progress:
            container = open_container(path, verify=True, progress=progress)
        model, layout = container.model, container.packed.layout
        facts["format"] = (
            f"{container.kind}, version {container.version}, tiles {tile_name(layout.tile)}"
        )
        facts["size"] = (
            f"{layout.size_bytes / 1e6:,.1f} MB of weights, "
            f"{layout.bank_bytes / 1e6:,.1f} MB of them in the expert bank"
        )
        facts["checksums"] = f"all {len(container.checksums) + 1} are right"
        data = {
            "format": container.kind,
            "version": container.version,
            "tile": layout.tile,
            "weight_bytes": layout.size_bytes,
            "bank_bytes": layout.bank_bytes,
            "verified_checksums": len(container.checksums) + 1,
        }
    elif not is_config(path):
        model = cflow.load(given.file)
    spec = model.spec if model else cflow.load_spec(given.file)
    facts |= {"spec": repr(spec), "parameters": f"{spec.parameters:,}"}
    data |= {"spec": settings_of(spec), "parameters": spec.parameters}
    if model:
        tokens = model.tokenizer.get_vocab_size() if model.tokenizer else None
        facts["weights"] = f"{model.quant}, {model.origin}"
        facts["tokenizer"] = f"{tokens:,} tokens" if tokens else "none"
        data |= {"quant": model.quant, "origin": model.origin, "tokenizer_tokens": tokens}
    traffic = cflow.traffic(spec)
    facts["at 4 bits"] = repr(traffic)
    data["traffic_at_4_bits"] = dataclasses.asdict(traffic)
    show(given, "\n".join(f"{name:<12}{fact}" for name, fact in facts.items()), data)
