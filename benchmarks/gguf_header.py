"""Write a small model with a vocabulary as large as Llama 3's, then open it in a fresh process,
and report that one's time and peak memory."""

import argparse
import random
import string
import subprocess
import sys
import time
from pathlib import Path

from memory_use import peak_megabytes

import cflow
from cflow.formats.gguf.shards import open_shards
from cflow.host.files import scratch_folder


def vocabulary(size: int) -> tuple[list[str], list[str]]:
    """As in Llama 3, every way to cut a token into two others is a merge: about two a token."""
    from tokenizers.pre_tokenizers import ByteLevel

    rng = random.Random(0)
    tokens = dict.fromkeys(sorted(ByteLevel.alphabet()))
    while len(tokens) < size:
        word = "".join(rng.choices(string.ascii_lowercase[:14], k=rng.randint(2, 12)))
        tokens |= dict.fromkeys(word[:end] for end in range(2, len(word) + 1))
    kept = dict.fromkeys(list(tokens)[:size])
    cuts = ((token[:cut], token[cut:]) for token in kept for cut in range(1, len(token)))
    return list(kept), [f"{a} {b}" for a, b in cuts if a in kept and b in kept][: 2 * size]


def write(path: Path, size: int) -> None:
    import gguf
    import numpy as np

    tokens, merges = vocabulary(size)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * (size - 256) + [3] * 256)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(size - 1)
    writer.add_tensor("token_embd.weight", np.zeros((size, 32), np.float16))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(32, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((32, 32), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    print(f"{size:,} tokens and {len(merges):,} merges", flush=True)


def measure(path: Path) -> None:
    started = time.perf_counter()
    model = cflow.load(path)
    assert model.tokenizer
    model.tokenizer.encode("a cab")
    loaded, megabytes = time.perf_counter(), peak_megabytes()
    open_shards(path)
    print(
        f"cflow.load, with the tokenizer: {loaded - started:.2f} s, {megabytes:.0f} MB (measured)"
    )
    print(f"The header alone: {time.perf_counter() - loaded:.2f} s (measured)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=150_000)
    parser.add_argument("--open", type=Path, help="open this file instead")
    given = parser.parse_args()
    if given.open:
        measure(given.open)
    else:
        with scratch_folder() as folder:
            write(folder / "model.gguf", given.tokens)
            subprocess.run([sys.executable, __file__, "--open", folder / "model.gguf"], check=True)
