"""The real Granite mixture: the memory that converting it takes, and its KL from transformers.

It downloads 2.7 GB, and transformers needs about 6 GB of memory for float32.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from memory_use import peak_megabytes

import cflow
from cflow.formats.hf.model import folder_of
from cflow.host.files import scratch_folder

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
STORY = Path(__file__).parent.parent / "tests" / "fixtures" / "story.txt"


def convert(quant: str) -> None:
    with scratch_folder() as folder:
        cflow.save(cflow.load(MODEL, quant=quant, head_quant="q8_0"), folder / "granite.cflow")
        print(f"{quant}: written as .cflow with a peak of {peak_megabytes():,.0f} MB (measured)")
    with cflow.Engine(cflow.load(MODEL, quant=quant, head_quant="q8_0")) as engine:
        tokens = engine.generate("What is the capital of France?", chat=True, max_tokens=16)
        reply = "".join(token.text for token in tokens)
    print(f"{quant}: converted in memory and run with a peak of {peak_megabytes():,.0f} MB")
    print(f"{quant}: {reply!r}")


def divergence(tokens: int) -> None:
    import torch
    import transformers

    model = cflow.load(MODEL, quant="q8_0")
    assert model.tokenizer
    ids = model.tokenizer.encode(STORY.read_text(encoding="utf-8")).ids[:tokens]
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder_of(model), dtype=torch.float32)
    with torch.inference_mode():
        theirs = peer(torch.tensor([ids])).logits[0].double().log_softmax(-1).numpy()
    del peer
    with cflow.Engine(model, context=len(ids)) as engine:
        ours = torch.from_numpy(engine.logits(ids)).double().log_softmax(-1).numpy()
    kl = (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()
    same = np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1))
    print(
        f"q8_0: a mean KL of {kl:.4f} from transformers in float32 over {len(ids)} tokens, and the "
        f"same argmax at {same:.1%} (measured)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--convert", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.convert:
        convert(given.convert)
    else:
        for quant in ("q4_0", "q8_0"):  # each in a fresh process, which has a peak of its own
            subprocess.run([sys.executable, __file__, "--convert", quant], check=True)
        divergence(given.tokens)
