"""How often a cache of each size would hold the expert that Granite's routers choose.

It writes data/expert_hits.json, which lesson 4 shows. Nothing is timed, so the computer may be
busy. The first run downloads 2.7 GB.
"""

import argparse
from pathlib import Path

import cflow
from cflow.studies.recorded import write_record

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RECORD = Path(__file__).parent.parent / "data" / "expert_hits.json"
TEXT, TOKENS = "mixed", 512


def main(file: Path | None, out: Path) -> None:
    model = cflow.load(file) if file else cflow.load(GRANITE, quant="q4_0", head_quant="q8_0")
    hits = cflow.expert_hits(model, TEXT, max_tokens=TOKENS)
    print(hits)
    record = {
        "model": model.spec.name,
        "quant": model.quant,
        "command": "python benchmarks/expert_hits.py",
        "basis": "simulated on a measured routing",
        "text": TEXT,
        "warm_up_tokens": hits.warm_up,
        "counted_tokens": hits.counted_tokens,
        "curve": [point._asdict() for point in hits.curve()],
    }
    write_record(out, record)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a .cflow to use instead")
    parser.add_argument("--out", type=Path, default=RECORD)
    main(**vars(parser.parse_args()))
