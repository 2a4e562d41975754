"""Real vocabularies, their test vectors, and real chat templates, from llama.cpp's source.

Those files are not ours to ship. `make bench-extra` fetches them.
"""

import os
from pathlib import Path

import pytest
import transformers

import cflow
from cflow.formats.gguf.header import read_header
from cflow.formats.gguf.tokenizer import text_from_gguf
from cflow.formats.hf.tokenizer import text_from_folder
from cflow.text.chat_template import render
from gguf_converter import llama_cpp
from vocabularies import CONTROL, awkward_texts, byte_level, dictate, write_gguf

MODELS = Path(__file__).parents[2] / "build" / "llama.cpp" / "models"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (MODELS.exists() or os.environ.get("CI")), reason="make bench-extra"),
]

HARMONY = (
    "<|channel|>analysis<|message|>the girl<|end|><|start|>assistant<|channel|>final<|message|>"
)
# A template -> the reasoning before its model's answer, the token after that, and its other marks.
CHATS = {
    "openai-gpt-oss-120b": (HARMONY, "<|return|>", "<|channel|> <|message|> <|end|> <|call|>"),
    "google-gemma-4-31B-it": (
        "<|channel>thought\nthe girl<channel|>",
        "<turn|>",
        "<|turn> <|channel> <channel|> <|think|>",
    ),
    "Qwen3.5-4B": ("the girl\n</think>\n\n", "<|im_end|>", "<|im_start|> <think> </think>"),
    "LFM2.5-8B-A1B": ("<think>the girl</think>", "<|im_end|>", "<|im_start|> <think> </think>"),
    "LFM2-8B-A1B": ("", "<|im_end|>", "<|im_start|>"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("", "<|stop|>", "[INST] [/INST]"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("", "<|stop|>", "[INST] [/INST]"),
}


def vectors(name):
    """The texts, and the ids that the model's own tokenizer gave for each."""
    texts, ids = (
        (MODELS / f"ggml-vocab-{name}.gguf.{end}").read_bytes().decode() for end in ("inp", "out")
    )
    lines = ids.splitlines()
    separator = "\n__ggml_vocab_test__\n"
    return texts.removesuffix(separator).split(separator), [
        list(map(int, n.split())) for n in lines
    ]


def vocabulary(name):
    data = (MODELS / f"ggml-vocab-{name}.gguf").read_bytes()
    return read_header(lambda offset, size: data[offset : offset + size], len(data)).settings


def ids_of(tokenizer, texts):
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]


def llama_cpps_ids(path, texts):
    parameters = llama_cpp().llama_model_default_params()
    parameters.vocab_only = True
    peer = llama_cpp()._internals.LlamaModel(path_model=str(path), params=parameters, verbose=False)
    return [peer.tokenize(text.encode(), add_bos=False, special=True) for text in texts]


@pytest.mark.parametrize(
    "name",
    ["gemma-4", "qwen35", "qwen2", "llama-bpe", "llama-spm", "gpt-2", "starcoder", "phi-3"],
)
def test_a_vocabulary_passes_its_vectors(name):
    texts, expected = vectors(name)
    assert len(texts) > 40
    assert ids_of(text_from_gguf(vocabulary(name).get)[0], texts) == expected


@pytest.mark.parametrize("pre", ["gpt-4o", "tekken", "lfm2", "dbrx"])  # the last is Olmo 3's
def test_a_pre_tokenizer_without_vectors_cuts_their_texts_as_llama_cpp_does(tmp_path, pre):
    """With Qwen's tokens, which cover the texts' scripts, and with ours, which span words."""
    texts = vectors("qwen35")[0]
    qwen = {key: value for key, value in vocabulary("qwen35").items() if "tokenizer.ggml" in key}
    for header in (byte_level(pre), qwen | {"tokenizer.ggml.pre": pre}):
        expected = llama_cpps_ids(write_gguf(tmp_path / "model.gguf", header), texts)
        assert ids_of(text_from_gguf(header.get)[0], texts) == expected


def test_gemma_4s_tokenizer_json_is_read_and_saved_as_a_gguf(tmp_path):
    header = {k.removeprefix("tokenizer.ggml."): v for k, v in vocabulary("gemma-4").items()}
    tokens = header["tokens"]
    transformers.GemmaTokenizer(
        vocab={token: n for n, token in enumerate(tokens)},
        merges=[tuple(merge.split(" ")) for merge in header["merges"]],
        extra_special_tokens=[
            token
            for token, kind in zip(tokens, header["token_type"], strict=True)
            if kind in (3, 4)
        ],
        chat_template=header["tokenizer.chat_template"],
        add_bos_token=True,
    ).save_pretrained(tmp_path)
    tokenizer, card = text_from_folder(tmp_path, {"model_type": "gemma4_text"})
    assert {"<eos>", "<turn|>"} <= {tokens[n] for n in card.eos_ids}
    texts, expected = vectors("gemma-4")
    assert ids_of(tokenizer, texts) == expected

    spec = cflow.ModelSpec(
        width=32, layers=1, heads=1, dense_width=32, experts=0, vocab_size=len(tokens)
    )
    spec = spec.replace(activation="swiglu")
    model = cflow.Model(spec, cflow.random_model(spec, quant="q8_0").weights, tokenizer, card)
    cflow.save(model, tmp_path / "saved.gguf")
    texts += [*awkward_texts(300, ["<|turn>"]), *("a" + "\n" * n for n in range(70))]
    assert llama_cpps_ids(tmp_path / "saved.gguf", texts) == ids_of(tokenizer, texts)


@pytest.mark.parametrize("options", [{}, {"enable_thinking": True}, {"enable_thinking": False}])
@pytest.mark.parametrize("name", CHATS)
def test_a_chat_is_rendered_as_in_transformers_and_ends_in_time(
    tmp_path, monkeypatch, name, options
):
    reasoning, end, marks = CHATS[name]
    template = (MODELS / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    added = dict.fromkeys([end, "<|bos|>", *marks.split()], CONTROL)
    header = byte_level("gpt-4o", added) | {"tokenizer.chat_template": template}
    header["tokenizer.ggml.bos_token_id"] = header["tokenizer.ggml.tokens"].index("<|bos|>")
    model = cflow.load(write_gguf(tmp_path / "model.gguf", header))
    judge = transformers.PreTrainedTokenizerFast(
        tokenizer_object=model.tokenizer, chat_template=template, **model.card.special_tokens
    )
    said = [("system", "Be brief."), ("user", "x"), ("assistant", "the end"), ("user", "é?")]
    messages = [{"role": role, "content": content} for role, content in said]
    for some in (messages[1:2], messages):
        expected = judge.apply_chat_template(
            some, tokenize=False, add_generation_prompt=True, **options
        )
        assert render(template, some, model.card.special_tokens | options) == expected

    dictate(monkeypatch, model.tokenizer.encode(f"{reasoning}the end{end}more<|stop|>").ids)
    with cflow.Engine(model, threads=1) as engine:
        sequence = engine.sequence()
        reply = sequence.chat(messages[:2], template_options=options)
        assert "".join(token.text for token in reply) == f"{reasoning}the end"
        sequence.chat("é?", template_options=options)  # whose history has no reasoning
        assert model.tokenizer.decode(sequence.ids, skip_special_tokens=False) == expected
