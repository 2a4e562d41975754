"""Say how much higher each shipped checkpoint's perplexity is than that of `standard`.

It scores the first 400 documents of a text, and gives 95% intervals over them. It trains nothing.
"""

import argparse
import sys
from pathlib import Path

from cflow.errors import CflowError
from cflow.formats.loading import load
from cflow.formats.shipped import shipped_specs
from cflow.host.files import read_json
from cflow.studies.checkpoint_quality import against_standard, on_both_texts
from cflow.studies.recorded import as_percent, write_record

RECORD = Path(__file__).parents[1] / "data" / "quality.json"


def main(text: str, record: bool) -> None:
    models = {name: load(name) for name in shipped_specs()}
    if record:
        both = on_both_texts(models, text)
        write_record(RECORD, read_json(RECORD) | {"against_standard": both})
        result = both["held_out"]
    else:
        result = against_standard(models, text)
    print(f"Perplexity against standard's, measured on {result['documents']} documents:")
    for name, ratio in result["ratios"].items():
        print(f"  {name:<20} {as_percent(ratio)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a file, stories or tinystories-valid")
    parser.add_argument(
        "--record", action="store_true", help="store it in data/quality.json as the held-out text"
    )
    try:
        main(**vars(parser.parse_args()))
    except CflowError as error:
        sys.exit(str(error))
