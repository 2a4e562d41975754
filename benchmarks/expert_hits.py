"""How often a cache of each size would hold the expert that Granite's routers choose.

It writes their routing to data/expert_hits.json, on which lesson 4 tries policies. Nothing is
timed, so the computer may be busy. The first run downloads 2.7 GB.
"""

import argparse
from pathlib import Path

import cflow
from cflow.studies.pretrained.recorded_routing import as_record
from cflow.studies.recorded import write_record

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RECORD = Path(__file__).parent.parent / "data" / "expert_hits.json"
TEXT, TOKENS = "mixed", 512


def main(file: Path | None, out: Path) -> None:
    model = cflow.load(file) if file else cflow.load(GRANITE, quant="q4_0", head_quant="q8_0")
    hits = cflow.expert_hits(model, TEXT, max_tokens=TOKENS)
    for policy in ("lru", "lrfu", "optimal"):
        points = hits.curve([0.125, 0.25, 0.5], policy=policy)
        print(f"{policy}:", ", ".join(f"{p.hit_rate:.0%} with {p.share:.1%}" for p in points))
    record = {
        "quant": model.quant,
        "command": "python benchmarks/expert_hits.py",
        "text": TEXT,
        "hits": as_record(hits),
    }
    write_record(out, record)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a .cflow to use instead")
    parser.add_argument("--out", type=Path, default=RECORD)
    main(**vars(parser.parse_args()))
