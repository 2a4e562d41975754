"""A random model in the full shape of Gemma 4 26B-A4B, in Q4_0, within a budget of RAM.

A fresh process chats with it, and another opens it in the workbench and visits every view that
runs the model. Each reports its peak resident memory, and this fails if one is over the budget.
The file takes 14 GB, and is made unless FOLDER has it.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from race_files import FAMILIES, DrawnBlocks, made_up_tokenizer

import cflow
from cflow.formats.gguf.export import export_gguf
from cflow.host.limits import peak_resident_bytes
from cflow.host.units import parse_size

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
REPLY_TOKENS = 16
VIEWS = ("traffic", "misses", "layout", "timeline", "experts", "next_token", "divergence", "fit")


def gemma_file(folder: Path) -> Path:
    path, family = folder / "gemma-4-26b-a4b-random.gguf", FAMILIES["gemma"]
    if not path.exists():
        model = cflow.random_model(family.spec(whole=True), quant="q4_0")
        text = made_up_tokenizer(model.spec.vocab_size) | {"tokenizer.chat_template": TEMPLATE}
        export_gguf(model.with_weights(DrawnBlocks(model.weights.source)), path, text)
    return path


def chat(path: Path, budget: int, prompt_tokens: int) -> None:
    """Two turns. By default the first is longer than a window, so that its KV cache fills."""
    model = cflow.load(path)
    assert model.tokenizer
    text = (Path(__file__).parents[1] / "data" / "mixed.txt").read_text(encoding="utf-8")
    question = model.tokenizer.decode(model.tokenizer.encode(text).ids[:prompt_tokens])
    with cflow.Engine(model, ram_bytes=budget) as engine:
        sequence = engine.sequence()
        for message in (question, "Why?"):
            times = [time.perf_counter()]
            reply = sequence.chat(message, max_tokens=REPLY_TOKENS, temperature=1.0, seed=0)
            times += [time.perf_counter() for _ in reply]
            print(
                f"The first token after {times[1] - times[0]:.1f} s, and then "
                f"{(len(times) - 2) / (times[-1] - times[1]):.2f} tok/s. The chat holds "
                f"{len(sequence.ids):,} tokens."
            )


def visit_views(path: Path, budget: int, views: list[str]) -> None:
    import cflow_lab

    bench = cflow_lab.Workbench(path, ram_bytes=budget)
    for name in ("overview", *views):
        bench._open_view(name)  # noqa: SLF001 - as a click on its tab does
        bench.wait()
        failures = bench._session.agenda.failures.values()  # noqa: SLF001
        print(f"{name}: {peak_resident_bytes() / 1e6:,.0f} MB so far", flush=True)
    for job in failures:
        print(f"{job.doing}: {job.error}")
    bench.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ram-bytes", type=parse_size, default="4GB")
    parser.add_argument("--prompt-tokens", type=int, default=1300)
    parser.add_argument("--views", nargs="*", default=VIEWS)
    parser.add_argument("--only", choices=("file", "chat", "workbench"))
    given = parser.parse_args()
    if not given.only:
        for part in ("file", "chat", "workbench"):
            subprocess.run([sys.executable, *sys.argv, "--only", part], check=True)
        return
    path, budget = gemma_file(given.folder), given.ram_bytes
    if given.only == "file":
        print(f"{path.name} takes {path.stat().st_size / 1e9:.1f} GB.")
        return
    if given.only == "chat":
        chat(path, budget, given.prompt_tokens)
    else:
        visit_views(path, budget, given.views)
    peak = peak_resident_bytes()
    print(f"The {given.only} peaked at {peak / 1e6:,.0f} MB of {budget / 1e6:,.0f} MB (measured).")
    sys.exit(peak > budget)


if __name__ == "__main__":
    main()
