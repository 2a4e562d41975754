"""GGUF in and out. llama.cpp, where it is installed, is the judge of both."""

import dataclasses
import json

import gguf
import numpy as np
import pytest

import cflow
from cflow.formats.gguf.export import export_gguf
from cflow.formats.gguf.tokenizer import text_from_gguf
from cflow.measure.peers.llama_cpp import Llama, check_build
from gguf_converter import llama_cpp

DENSE = cflow.ModelSpec(
    width=64,
    layers=2,
    vocab_size=96,
    heads=4,
    kv_heads=2,
    dense_width=96,
    activation="swiglu",
    tied_head=False,
)
SPECS = [
    DENSE.replace(rope_scaling=(1.0, 1.0, 2.0, 3.0, 8.0, 8.0, 8.0, 8.0)),
    DENSE.replace(dense_width=0, experts=4, expert_width=32, top_k=2),
]
IDS = list(range(3, 90, 4))
TEXT = "Hello, wörld! It's 12345 o'clock…\n\n  the  end 🐈"


def logits_of(model):
    with cflow.Engine(model) as engine:
        return engine.logits(IDS)


def rewrite(
    source, target, retype=lambda name: None, add=lambda writer: None, without=(), family="llama"
):
    """Copy a float GGUF through the library's own writer."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, family)
    for name, field in reader.fields.items():
        if name.startswith("llama."):
            writer.add_key_value(name.replace("llama", family), field.contents(), field.types[0])
    add(writer)
    for tensor in reader.tensors:
        kind = retype(tensor.name) if tensor.data.ndim > 1 else None
        if tensor.name not in without:
            writer.add_tensor(
                tensor.name,
                gguf.quantize(tensor.data, kind) if kind else tensor.data,
                raw_dtype=kind,
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("quant", ["f32", "q8_0", "q4_0"])
def test_a_round_trip_loses_nothing(tmp_path, spec, quant):
    model = cflow.random_model(spec, quant=quant)
    export_gguf(model, tmp_path / "model.gguf")
    loaded = cflow.load(tmp_path / "model.gguf")
    assert loaded.quant == quant
    np.testing.assert_array_equal(logits_of(loaded), logits_of(model))


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(("quant", "tolerance"), [("f32", 1e-4), ("q4_0", 0.05)])
def test_llama_cpp_reads_the_file_as_we_do(tmp_path, spec, quant, tolerance):
    llama_cpp()
    export_gguf(cflow.random_model(spec, quant=quant), tmp_path / "model.gguf")
    peer = Llama(Llama.load(str(tmp_path / "model.gguf")), 64, 1, flash=False, f32_cache=True)
    peer.feed([IDS], 0)
    np.testing.assert_allclose(
        logits_of(cflow.load(tmp_path / "model.gguf"))[-1], peer.logits(), atol=tolerance
    )


@pytest.mark.parametrize(
    ("family", "vectors"),
    [
        ("qwen2", {"attn_q.bias": 64, "attn_k.bias": 32, "attn_v.bias": 32}),
        ("qwen3", {"attn_q_norm.weight": 16, "attn_k_norm.weight": 16}),
    ],
)
def test_llama_cpp_reads_a_qwen_file_as_we_do(tmp_path, family, vectors):
    """Qwen's rows of Q and K are not permuted, and it has biases or norms that Llama lacks."""
    llama_cpp()
    rng = np.random.default_rng(0)

    def add(writer):
        writer.add_tokenizer_model("no_vocab")
        for layer in range(DENSE.layers):
            for name, width in vectors.items():
                writer.add_tensor(f"blk.{layer}.{name}", rng.normal(1, 0.5, width).astype("f4"))

    export_gguf(cflow.random_model(DENSE, quant="f32"), tmp_path / "llama.gguf")
    path = rewrite(tmp_path / "llama.gguf", tmp_path / "qwen.gguf", add=add, family=family)
    peer = Llama(Llama.load(str(path)), 64, 1, flash=False, f32_cache=True)
    peer.feed([IDS], 0)
    np.testing.assert_allclose(logits_of(cflow.load(path))[-1], peer.logits(), atol=1e-4)


def test_other_types_are_widened_to_within_half_a_step_of_q8_0(tmp_path):
    export_gguf(cflow.random_model(DENSE, quant="f32"), tmp_path / "float.gguf")
    kinds = {
        "attn_q": "Q4_0",
        "attn_k": "Q8_0",
        "attn_v": "Q4_1",
        "ffn_up": "BF16",
        "ffn_down": "F16",
    }
    path = rewrite(
        tmp_path / "float.gguf",
        tmp_path / "mixed.gguf",
        lambda name: gguf.GGMLQuantizationType[kinds.get(name.split(".")[-2], "Q4_0")],
    )
    with pytest.warns(UserWarning, match="Q4_1 tensors are requantised to Q8_0"):
        mixed = cflow.load(path)
    assert mixed.quant == "bf16+f16+q4_0+q8_0"
    stored = next(t for t in gguf.GGUFReader(path).tensors if t.name == "blk.0.attn_v.weight")
    values = mixed.weights.source.floats(mixed.spec.graph.tensors["attention.0.value"])
    exact = gguf.dequantize(stored.data, stored.tensor_type).reshape(-1, 32)
    errors = np.abs(values.reshape(exact.shape) - exact)
    assert (errors <= 0.0045 * np.abs(exact).max(axis=1, keepdims=True)).all()
    np.testing.assert_allclose(logits_of(mixed), logits_of(mixed.replace(quant="f32")), atol=0.06)


def byte_level_vocabulary(splitting):
    stored = json.loads(cflow.load("standard").tokenizer.to_str())["model"]
    tokens = sorted(stored["vocab"], key=stored["vocab"].get)
    return {
        "model": "gpt2",
        "pre": splitting,
        "tokens": tokens,
        "merges": [" ".join(m) for m in stored["merges"]],
        "token_type": [3] + [1] * 2047,
    }


def sentence_piece_vocabulary(_):
    pieces = [
        "▁t",
        "he",
        "▁the",
        "ll",
        "llo",
        "▁e",
        "nd",
        "▁end",
        "▁▁",
        "ck",
        "lo",
        "12",
        *"▁Hhelowrdtsckn12345',!",
    ]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    return {
        "model": "llama",
        "tokens": tokens,
        "scores": [-float(n) for n in range(len(tokens))],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
    }


@pytest.mark.parametrize(
    ("make", "splitting"),
    [
        *((byte_level_vocabulary, s) for s in ("gpt-2", "smollm", "llama-bpe", "qwen2")),
        (sentence_piece_vocabulary, ""),
    ],
)
def test_the_tokenizer_agrees_with_llama_cpps(tmp_path, make, splitting):
    vocabulary = make(splitting)

    def add(writer):
        for key, value in vocabulary.items():
            (writer.add_string if isinstance(value, str) else writer.add_array)(
                f"tokenizer.ggml.{key}", value
            )
        writer.add_bos_token_id(vocabulary["token_type"].index(3))
        writer.add_eos_token_id(vocabulary["token_type"].index(3))

    export_gguf(
        cflow.random_model(DENSE.replace(vocab_size=len(vocabulary["tokens"])), quant="f32"),
        tmp_path / "bare.gguf",
    )
    path = rewrite(tmp_path / "bare.gguf", tmp_path / "model.gguf", add=add)
    tokenizer = cflow.load(path).tokenizer
    assert tokenizer.decode(tokenizer.encode(TEXT).ids) == TEXT
    assert tokenizer.encode(TEXT).ids == llama_cpp().Llama(
        str(path), vocab_only=True, verbose=False
    ).tokenize(TEXT.encode())


def test_an_unknown_tokenizer_is_left_out_with_a_notice():
    with pytest.warns(UserWarning, match="not implemented"):
        header = {"tokenizer.ggml.model": "rwkv", "tokenizer.ggml.tokens": ["a"]}
        assert text_from_gguf(header.get)[0] is None


def test_damaged_files_are_refused(tmp_path):
    path, rng = tmp_path / "model.gguf", np.random.default_rng(0)
    export_gguf(cflow.random_model(DENSE, quant="f32"), path)
    good = path.read_bytes()
    with pytest.raises(cflow.CflowError, match=r"'blk\.1\.ffn_up\.weight' is missing"):
        cflow.load(rewrite(path, tmp_path / "short.gguf", without=["blk.1.ffn_up.weight"]))
    damaged = [(good[:cut], "truncated") for cut in (0, 10, 100, 1000, len(good) - 40)]
    damaged += [
        (good[:8] + b"\xff" * 8 + good[16:], "absurd"),
        (good.replace(b"llama", b"llamb"), "architecture 'llamb'"),
    ]
    for data, cause in damaged:
        path.write_bytes(data)
        with pytest.raises(cflow.CflowError, match=cause):
            cflow.load(path)
    refused = 0
    for at in rng.integers(1800, size=150):  # GGUF has no checksum, so some changes must go unseen
        path.write_bytes(good[:at] + b"\xfe" + good[at + 1 :])
        try:
            cflow.load(path)
        except cflow.CflowError:
            refused += 1
    assert refused > 100


def test_a_peer_without_vector_instructions_is_refused():
    check_build("CPU : SSE3 = 1 | AVX2 = 1 | FMA = 1", frozenset({"avx2"}))
    with pytest.raises(cflow.CflowError, match="built without AVX2, AVX512"):
        check_build("CPU : SSE3 = 1 | AVX2 = 0 | AVX512_VNNI = 1", frozenset({"avx2", "avx512f"}))


def test_bench_gives_both_engines_the_same_weights(shipped):
    llama_cpp()
    result = cflow.bench(
        cflow.random_model(SPECS[1]), against="llama.cpp", tokens=8, depth=5, rounds=2
    )
    assert result.logit_correlation > 0.999
    assert result.ratio.low <= result.ratio.value <= result.ratio.high
    assert all(value for row in result.engines for value in dataclasses.astuple(row))
    with pytest.raises(cflow.CflowError, match=r"cannot express.*delays"):
        cflow.bench(shipped, against="llama.cpp")
