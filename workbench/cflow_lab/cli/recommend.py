"""The command that finds the fastest settings within limits on RAM and on quality."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import cflow
from cflow.analysis.beliefs import range_text
from cflow.host.units import size_text
from cflow_lab.cli.common import MODEL_HELP, TEXT_HELP, Arguments, chosen, command, parse_bytes
from cflow_lab.cli.output import note, show

_KEYWORDS = ("ram_bytes", "max_kl", "text", "context", "threads", "download")


def add_commands(commands: Any) -> None:
    parser = command(commands, "recommend", recommend)
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--ram-bytes", type=parse_bytes, metavar="SIZE", help="default: the RAM that is free")
    add("--max-kl", type=float, metavar="NATS", help="the limit on the KL (default: 0.05)")
    add("--text", help=f"{TEXT_HELP} (default: mixed)")
    add("--context", type=int, metavar="N", help="the most tokens in a sequence")
    add("--threads", type=int, metavar="N")
    add(
        "--no-download",
        dest="download",
        action="store_false",
        help="for a hub model that is not here yet, only predict its speed",
    )


def recommend(given: Arguments) -> None:
    """Find the fastest settings for a model, within a budget of RAM and a limit on the KL."""
    try:
        rows = cflow.recommend(given.model, **chosen(given, _KEYWORDS)).to_dict("records")
    except KeyboardInterrupt:
        note("The same command goes on from where this one was.")
        raise
    show(given, "\n".join(_lines(rows)), rows)


def _lines(rows: list[dict[str, Any]]) -> Iterator[str]:
    for number, row in enumerate(rows, 1):
        speeds = range_text((row["slowest"], row["fastest"]), "{:,.1f}".format)
        if math.isnan(row["kl"]):
            figures = f"{speeds} tok/s, KL unknown"
        else:
            interval = range_text((row["kl_low"], row["kl_high"]), "{:.3f}".format)
            figures = f"{row['tokens_per_second']:,.1f} tok/s ({speeds}), KL {row['kl']:.3f}"
            figures += f" ({interval})" if row["kl"] else ""
        yield f"{number}. {figures}, {size_text(row['resident_bytes'])} of RAM"
        yield f"   {row['command']}\n"
    yield textwrap.fill(rows[0]["basis"], 100)
