"""What δd = 1 costs a pretrained model in more and more layers, untouched and repaired.

It writes data/retrofit.json after each point. The quality part takes a few minutes a point. The
speed part, --speed, needs no repair and a quiet machine, and adds its figures to the same file.
"""

import argparse
import dataclasses
import json
import platform
import time
from itertools import zip_longest
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from memory_use import peak_megabytes

import cflow
from cflow.host.limits import usable_cores
from cflow.measure.divergence import divergences
from cflow.studies.recorded import write_record
from cflow.text.corpus import halves
from cflow.training.retrofit.api import calibration_windows, ranked_layers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RECORD = Path(__file__).parent.parent / "data" / "retrofit.json"
COUNTS = (0, 16, 8, 4, 24, 30)
CALIBRATION_TOKENS, SCORED_TOKENS, CONTEXT = 12288, 3072, 512


def texts(*, narrow: bool = False) -> tuple[list[str], list[str]]:
    """Documents to calibrate on, and others to score. Each list takes turns among the bundled
    mixed text (unless it is `narrow`), the bundled stories and Python's help topics."""
    manual = sorted({topic[:1500] for topic in topics.values() if len(topic) > 800})
    sources = ["stories", manual] if narrow else ["mixed", "stories", manual]
    calibration, held_out = zip(*map(halves, sources), strict=True)
    return in_turns(calibration), in_turns(held_out)


def in_turns(lists: tuple[list[str], ...]) -> list[str]:
    return [document for turn in zip_longest(*lists) for document in turn if document]


def delayed(model: cflow.Model, layers: list[int]) -> cflow.Model:
    return model.replace(dense_delay=[int(l in layers) for l in range(model.spec.layers)])


def start_record(model: cflow.Model) -> dict[str, Any]:
    started = time.process_time()
    windows = calibration_windows(model, texts()[0], CALIBRATION_TOKENS)
    ranking = ranked_layers(model, windows, list(range(model.spec.layers)), {"dense_delay": 1})
    return {
        "model": MODEL,
        "command": "python benchmarks/retrofit.py",
        "basis": "path_bytes is analytic, at 4 bits a weight; the rest is measured",
        "text": f"mixed, stories and the help topics of Python {platform.python_version()}",
        "calibration_tokens": sum(map(len, windows)),
        "scored_in": "q8_0",
        "ranking": ranking,
        "ranking_cpu_seconds": time.process_time() - started,
        "points": [],
    }


def quality_point(model: cflow.Model, layers: list[int]) -> dict[str, Any]:
    calibration, held_out = texts()
    cpu_started = time.process_time()
    repaired = cflow.retrofit(model, calibration, layers=layers, max_tokens=CALIBRATION_TOKENS)
    point = {
        "count": len(layers),
        "layers": layers,
        "path_bytes": cflow.traffic(repaired.spec).path_bytes,
        "repair_cpu_seconds": time.process_time() - cpu_started,
    }
    reference = model.replace(quant="q8_0")
    changed = [delayed(reference, layers), repaired.replace(quant="q8_0")]
    scores = divergences(changed, reference, held_out, context=CONTEXT, max_tokens=SCORED_TOKENS)
    return point | dict(
        zip(("untouched", "repaired"), map(dataclasses.asdict, scores), strict=True)
    )


def measure_speed(model: cflow.Model, record: dict[str, Any]) -> None:
    """A repair changes no shape and no format, so a repaired model times as an untouched one."""
    rounded = model.replace(quant="q4_0", head_quant="q8_0")
    record["speed"] = {"quant": rounded.quant, "threads": usable_cores()}
    for point in record["points"]:
        sides = (rounded, delayed(rounded, point["layers"]))
        result = cflow.compare(*({"model": side, "threads": usable_cores()} for side in sides))
        point["speed"] = {
            "tokens_per_second": result.b_tokens_per_second,
            "original_tokens_per_second": result.a_tokens_per_second,
            "ratio": dataclasses.asdict(result.ratio),
        }
        print(f"{point['count']} layers: {result.ratio} the original's speed (measured)")


def on_narrow_text() -> None:
    """One call for 16 layers, timed with their choice, on two kinds of text instead of many."""
    calibration, held_out = texts(narrow=True)
    model, started = cflow.load(MODEL), time.perf_counter()
    repaired = cflow.retrofit(model, calibration, layers=16, max_tokens=CALIBRATION_TOKENS)
    print(f"Chosen and repaired in {time.perf_counter() - started:.0f} s (measured)")
    reference = model.replace(quant="q8_0")
    untouched = reference.replace(dense_delay=repaired.spec.dense_delay)
    changed = [untouched, repaired.replace(quant="q8_0")]
    scores = divergences(changed, reference, held_out, context=CONTEXT, max_tokens=SCORED_TOKENS)
    print(f"Untouched: {scores[0]}\nRepaired: {scores[1]}")


def delay_experts() -> None:
    """δe = 1 in the upper half of Granite. It downloads 2.7 GB, and takes about 7 GB of memory."""
    calibration, held_out = texts()
    model = cflow.load(MIXTURE, quant="q8_0")
    repaired = cflow.retrofit(
        model, calibration, expert_delay=1, layers=range(12, 24), max_tokens=4096
    )
    untouched = model.replace(expert_delay=repaired.spec.expert_delay)
    scores = divergences([untouched, repaired], model, held_out, context=CONTEXT, max_tokens=768)
    print(f"Untouched: {scores[0]}\nRepaired: {scores[1]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", action="store_true", help="only time the recorded points")
    parser.add_argument("--resume", action="store_true", help="keep the points that are recorded")
    parser.add_argument("--experts", action="store_true", help="only try δe = 1 on Granite")
    parser.add_argument("--narrow", action="store_true", help="only 16 layers, on narrower text")
    parser.add_argument("--counts", type=int, nargs="+", default=COUNTS, metavar="N")
    parser.add_argument("--out", type=Path, default=RECORD)
    given = parser.parse_args()
    if given.experts or given.narrow:
        (delay_experts if given.experts else on_narrow_text)()
        return
    if (given.speed or given.resume) and not given.out.exists():
        parser.error(f"{given.out} does not exist yet. Run without --speed and --resume first.")
    model = cflow.load(MODEL)
    is_new = not (given.speed or given.resume)
    record = start_record(model) if is_new else json.loads(given.out.read_text(encoding="utf-8"))
    if given.speed:
        measure_speed(model, record)
        write_record(given.out, record)
        return
    for count in given.counts:
        if any(point["count"] == count for point in record["points"]):
            continue
        point = quality_point(model, sorted(record["ranking"][:count]))
        record["points"] = sorted([*record["points"], point], key=lambda each: each["count"])
        write_record(given.out, record)
        print(
            f"{count} layers: KL {point['untouched']['kl']:.3f} untouched, "
            f"{point['repaired']['kl']:.3f} repaired in {point['repair_cpu_seconds']:.0f} CPU "
            f"seconds; peak memory so far {peak_megabytes():,.0f} MB (measured)",
            flush=True,
        )


if __name__ == "__main__":
    main()
