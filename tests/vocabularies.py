"""Small vocabularies as GGUF holds them, awkward texts, and a model that says what it is told."""

import functools
import io
import json
import random
from pathlib import Path

import gguf
import numpy as np
import sentencepiece
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import cflow
from cflow.formats.gguf.tokenizer import text_from_gguf

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
_PARTS = [
    *("the", "The", " little", " girl", "camelCase", "HTTPServer", "it's", "I'LL", "'", "x"),
    *(
        "1",
        "23",
        "4567",
        " 1000000",
        "3.14",
        "½",
        "٣",
        "!",
        "...",
        "?!",
        " (",
        ")/",
        "$+",
        "`",
        "_",
    ),
    *(" ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", " \n ", "\u00a0"),
    *(
        "é",
        "e\u0301",
        "Ünï",
        "괜찮죠",
        "猫",
        "です。",
        "Привет",
        "नमस्ते",
        "🎉",
        "👩\u200d🚀",
        "\ufffd",
    ),
]


def awkward_texts(count, extra=(), seed=0):
    choose = random.Random(seed)
    return [
        "".join(choose.choices([*_PARTS, *extra], k=choose.randint(1, 9))) for _ in range(count)
    ]


@functools.cache
def _merged_across_words():
    """Trained without any splitting, so that each wrong cut of a text changes its tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(awkward_texts(3000, seed=1), trainer)
    return json.loads(tokenizer.to_str())["model"]


def byte_level(pre="gpt-2", added=None, **settings):
    """No merge makes its last ordinary token. Then come <|start|>, <|stop|> and `added`."""
    model = _merged_across_words()
    merges = [" ".join(pair) for pair in model["merges"]]
    tokens = dict.fromkeys([*sorted(model["vocab"], key=model["vocab"].get), "Ġunmerged"], NORMAL)
    ids = {"bos_token_id": len(tokens), "eos_token_id": len(tokens) + 1}
    tokens |= {"<|start|>": CONTROL, "<|stop|>": CONTROL} | (added or {})
    listed = {"tokens": list(tokens), "token_type": list(tokens.values()), "merges": merges}
    return _header({"model": "gpt2", "pre": pre} | listed | ids | settings)


@functools.cache
def sentence_piece_model(**options):
    """The bytes of a tokenizer.model, trained with Llama 2's settings."""
    story = (Path(__file__).parent / "fixtures" / "story.txt").read_text(encoding="utf-8")
    settings = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    } | options
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*story.splitlines(), *["a  b     c         é 1"] * 9]),
        model_writer=file,
        vocab_size=420,
        minloglevel=2,
        num_threads=1,
        **settings,
    )
    return file.getvalue()


def sentence_piece(added=None, **settings):
    model = sentencepiece.SentencePieceProcessor(model_proto=sentence_piece_model())
    tokens = [*map(model.id_to_piece, range(len(model))), *(added or {})]
    types = [UNKNOWN, CONTROL, CONTROL, *[BYTE] * 256, *[NORMAL] * (len(model) - 259)]
    # In Llama 2's vocabulary, all runs of spaces have the same score.
    scores = [
        model.get_score(n) if n < len(model) and (token == "▁" or token.strip("▁")) else -1e9
        for n, token in enumerate(tokens)
    ]
    types += (added or {}).values()
    listed = {"tokens": tokens, "token_type": types, "scores": scores}
    return _header({"model": "llama"} | listed | settings)


def sentence_piece_by_merges(added=None, **settings):
    """Gemma 4's kind. It has tokens for runs of line breaks, and its scores say nothing."""
    scored = sentence_piece(dict.fromkeys(("\n", "\n\n", "\n\n\n"), NORMAL) | (added or {}))
    tokens, types = (scored[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    known = set(tokens)
    merges = [
        f"{token[:cut]} {token[cut:]}"
        for token in tokens
        for cut in range(1, len(token))
        if {token[:cut], token[cut:]} <= known
    ]
    listed = {"tokens": tokens, "token_type": types, "merges": merges}
    roles = {"bos_token_id": 1, "eos_token_id": 2, "add_space_prefix": False}
    return _header({"model": "gemma4"} | listed | roles | settings)


def _header(settings):
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items() if value is not None}


def write_gguf(path, header):
    """A Llama of one layer, whose weights are all zero."""
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"context_length": 512, "embedding_length": 32, "feed_forward_length": 32}
    sizes |= {"block_count": 1, "attention.head_count": 1, "attention.layer_norm_rms_epsilon": 1e-5}
    for key, value in ({f"llama.{key}": value for key, value in sizes.items()} | header).items():
        if type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    shapes = {"token_embd": (len(header["tokenizer.ggml.tokens"]), 32)}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), 32)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = 32, 32
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def with_text(model, header):
    """A model's weights, with the tokenizer and the card of a GGUF header."""
    return cflow.Model(model.spec, model.weights, *text_from_gguf(header.get))


def dictate(monkeypatch, ids):
    """From now on, each generation samples these ids in order, whatever the logits are."""

    def sampler(*settings):
        remaining = iter(ids)
        return lambda logits: next(remaining)

    monkeypatch.setattr("cflow.runtime.generation.Sampler", sampler)
