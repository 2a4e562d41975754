"""SmolLM2 as people download it: converted, and then quantised by llama.cpp itself."""

import numpy as np
import pytest
import torch

import cflow
from cflow.formats.hf.model import folder_of
from cflow.host.files import bundled_folder
from cflow.measure.peers.llama_cpp import quantise_file
from cflow.measure.windows import scored_windows
from gguf_converter import convert, llama_cpp

CONTEXT, TOKENS = 512, 2500


def llama_cpp_perplexity(path, windows):
    peer = llama_cpp().Llama(
        str(path), n_ctx=CONTEXT, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    losses = []
    for ids in windows:
        peer.reset()
        peer.eval(ids[:-1])
        logits = torch.from_numpy(peer.scores[: len(ids) - 1])
        losses += torch.nn.functional.cross_entropy(
            logits, torch.tensor(ids[1:]), reduction="none"
        ).tolist()
    peer.close()
    return np.exp(np.mean(losses))


@pytest.mark.parametrize("size", ["135M", "360M"])
def test_q4_k_m_has_the_perplexity_that_llama_cpp_gets(tmp_path, hub_model, story, size):
    llama_cpp()
    original, path = hub_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct"), tmp_path / "Q4_K_M.gguf"
    halves = convert(folder_of(original), tmp_path / "F16.gguf", dtype="f2", pre="smollm")
    quantise_file(halves, path, "Q4_K_M")
    halves.unlink()
    model = cflow.load(path)
    # Only the FFN's width is a multiple of 256, so llama.cpp falls back on the other two.
    assert set(model.quant.split("+")) == {"q4_k", "q6_k", "q5_0", "q8_0"}
    assert model.tokenizer.encode(story).ids == original.tokenizer.encode(story).ids

    text = [story, (bundled_folder("data") / "stories.txt").read_text(encoding="utf-8")[:20_000]]
    windows = scored_windows(model, text, CONTEXT, TOKENS)
    ours = cflow.perplexity(model, text, context=CONTEXT, max_tokens=TOKENS)
    theirs = llama_cpp_perplexity(path, windows)
    print(f"{size}: {ours.perplexity:.3f}, and {theirs:.3f} in llama.cpp, on {ours.tokens} tokens")
    assert ours.tokens == sum(len(ids) - 1 for ids in windows) > 2000
    assert ours.perplexity == pytest.approx(theirs, rel=0.01)
