"""`save` to a .gguf. The judges are the source's own tokenizer, transformers and llama.cpp."""

import dataclasses
import json
import shutil

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

import cflow
from cflow.formats.hf.model import folder_of
from cflow.formats.hf.older_tokenizer import from_sentence_piece
from cflow.text.splitting import SPLITTINGS
from cflow_lab.cli import main
from gguf_converter import llama_cpp
from vocabularies import (
    CONTROL,
    USER_DEFINED,
    awkward_texts,
    byte_level,
    sentence_piece,
    sentence_piece_by_merges,
    sentence_piece_model,
    with_text,
    write_gguf,
)

SPEC = cflow.ModelSpec(
    width=32, layers=2, vocab_size=2080, heads=2, dense_width=32, activation="swiglu"
)
MIXTURE = SPEC.replace(dense_width=0, experts=4, expert_width=32, top_k=2)
ADDED = {"<|user|>": CONTROL, "<think>": USER_DEFINED}
TEXTS = awkward_texts(200, [*ADDED, " unmerged", "<s>", "</s>", "<|stop|>", " " * 9], seed=5)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|user|>{{ m.content }}{{ eos_token }}{% endfor %}"
)
CHAT = [{"role": "user", "content": "Is the sky blue? 🎉"}]
# As Llama 3's tokenizer.json spells it, which is not as splitting.py does.
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def small(header=None, tokenizer=None, **card):
    model = with_text(cflow.random_model(SPEC), header or byte_level(added=ADDED))
    card = dataclasses.replace(model.card, **card)
    return cflow.Model(SPEC, model.weights, tokenizer or model.tokenizer, card)


def saved(model, folder, **options):
    cflow.save(model, folder / "saved.gguf", **options)
    return folder / "saved.gguf"


def peer_of(path, **options):
    return llama_cpp().Llama(str(path), n_threads=1, n_threads_batch=1, verbose=False, **options)


def assert_tokens(path, expected, texts=TEXTS):
    assert [one.ids for one in cflow.load(path).tokenizer.encode_batch(texts)] == expected
    peer = peer_of(path, vocab_only=True)
    assert [peer.tokenize(text.encode(), special=True) for text in texts] == expected


def assert_same_tokens(model, folder, texts=TEXTS):
    assert_tokens(saved(model, folder), [model.tokenizer.encode(t).ids for t in texts], texts)


def chat_in(peer, messages):
    from llama_cpp.llama_chat_format import Jinja2ChatFormatter

    eos, bos = (peer._model.token_get_text(n) for n in (peer.token_eos(), peer.token_bos()))
    template = peer.metadata["tokenizer.chat_template"]
    return Jinja2ChatFormatter(template, eos, bos)(messages=messages).prompt


def split_by(pattern):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


_USUAL = ("gpt-2", "smollm", "llama-bpe", "qwen2")
_ONE_OF_EACH = {splitting: name for name, splitting in reversed(SPLITTINGS.items())}.values()


@pytest.mark.parametrize(
    "pre", [pytest.param(p, marks=() if p in _USUAL else pytest.mark.slow) for p in _ONE_OF_EACH]
)
def test_a_byte_level_tokenizer_keeps_its_tokens(tmp_path, pre):
    assert_same_tokens(small(byte_level(pre, ADDED)), tmp_path)


def test_a_pattern_is_known_however_it_is_spelt(tmp_path):
    model = small(byte_level("llama-bpe", ADDED))
    model.tokenizer.pre_tokenizer = split_by(LLAMA_3)
    assert_same_tokens(model, tmp_path)


@pytest.mark.parametrize(
    "settings", [{}, {"add_space_prefix": False}, {"add_bos_token": False, "add_eos_token": True}]
)
def test_sentence_piece_keeps_its_tokens(tmp_path, story, settings):
    model = small(sentence_piece(ADDED, **settings))
    assert_same_tokens(model, tmp_path, [*TEXTS, story])


def test_gemma_4s_tokenizer_keeps_its_merges(tmp_path, story):
    model = small(sentence_piece_by_merges(ADDED | {"<|turn>": CONTROL}))
    model.tokenizer.pre_tokenizer = pre_tokenizers.Split(
        " ", "merged_with_previous"
    )  # as published
    assert_same_tokens(model, tmp_path, [*TEXTS, story])
    assert (
        peer_of(tmp_path / "saved.gguf", vocab_only=True).metadata["tokenizer.ggml.model"]
        == "gemma4"
    )


def test_a_tokenizer_model_gives_the_tokens_that_sentencepiece_does(tmp_path, story):
    (tmp_path / "tokenizer.model").write_bytes(sentence_piece_model())
    model = small(sentence_piece(), from_sentence_piece(tmp_path / "tokenizer.model"), start_id=1)
    judge = sentencepiece.SentencePieceProcessor(model_proto=sentence_piece_model())
    texts = [*awkward_texts(200), story]
    assert_tokens(saved(model, tmp_path), judge.encode(texts, add_bos=True), texts)


def test_phi_3s_tokens_still_take_the_spaces_after_them(tmp_path):
    header = sentence_piece(ADDED | {"<|endoftext|>": CONTROL}) | {"general.name": "Phi-3-mini"}
    assert_same_tokens(small(header), tmp_path, ["<|user|> \n the", "<s> the"])


def test_a_model_that_was_trained_here_keeps_its_start_token(tmp_path, shipped, story):
    model = cflow.Model(SPEC, cflow.random_model(SPEC).weights, shipped.tokenizer, shipped.card)
    expected = [[shipped.card.start_id, *shipped.tokenizer.encode(story).ids]]
    assert_tokens(saved(model, tmp_path), expected, [story])


def test_suppressed_tokens_are_kept_and_never_generated(tmp_path):
    allowed = 700
    others = [n for n in range(SPEC.vocab_size) if n != allowed]
    path = saved(small(generation={"suppress_tokens": others}), tmp_path)
    peer_of(path, vocab_only=True)  # llama.cpp refuses any type but int32 there
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.suppress_tokens"].contents() == others
    with cflow.Engine(cflow.load(path)) as engine:
        assert [token.id for token in engine.generate([5], max_tokens=3)] == [allowed] * 3


def test_the_template_the_ends_and_the_penalty_are_kept(tmp_path):
    header = byte_level(added=ADDED) | {"tokenizer.chat_template": TEMPLATE}
    ends = tuple(map(header["tokenizer.ggml.tokens"].index, ("<|stop|>", "<|user|>")))
    model = small(header, eos_ids=ends, generation={"repetition_penalty": 1.25, "min_length": 3})
    with pytest.raises(cflow.CflowError, match=r"config's min_length.*exact_tokens=False"):
        saved(model, tmp_path)
    assert not list(tmp_path.glob("*.gguf"))
    with pytest.warns(UserWarning, match="no place for the generation config's min_length"):
        path = saved(model, tmp_path, exact_tokens=False)
    card = cflow.load(path).card
    assert (card.eos_ids, card.chat_template) == (ends, TEMPLATE)
    assert card.generation == {"repetition_penalty": 1.25}
    peer = peer_of(path, vocab_only=True)
    assert chat_in(peer, CHAT) == "<|start|><|user|>Is the sky blue? 🎉<|stop|>"
    is_end = llama_cpp().llama_vocab_is_eog
    assert tuple(n for n in range(SPEC.vocab_size) if is_end(peer._model.vocab, n)) == ends


def changed(header=None, **parts):
    model = small(header)
    for name, part in parts.items():
        setattr(model.tokenizer, name, part)
    return model


def with_a_token_that_strips():
    model = small()
    model.tokenizer.add_tokens([AddedToken("<mask>", lstrip=True)])
    return model


def side_by_side(net):
    x = net.embedding()
    for _ in net.layers():
        x = x + net.dense(x) + net.attention(x)
    return net.head(x)


def without_a_merge():
    described = json.loads(small(sentence_piece()).tokenizer.to_str())
    del described["model"]["merges"][40]
    return small(sentence_piece(), Tokenizer.from_str(json.dumps(described)))


def with_whole_words():
    """As gpt-oss's tokenizer.json, for which llama.cpp has only a rule that always merges."""
    model = small(byte_level("gpt-4o", ADDED))
    model.tokenizer.model.ignore_merges = True
    return model


def with_cased_words(pre, ending, digits):
    """The pattern of gpt-oss and of Mistral's Tekken, which knows the case of every letter."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [rf"[^\r\n\p{{L}}\p{{N}}]?{upper}{a}{lower}{b}{ending}" for a, b in ("*+", "+*")]
    rest = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return changed(byte_level(pre, ADDED), pre_tokenizer=split_by("|".join([*words, digits, rest])))


def with_a_space_only_at_first():
    spaces = pre_tokenizers.Metaspace("▁", "first", split=False)
    return changed(sentence_piece(), normalizer=normalizers.Sequence([]), pre_tokenizer=spaces)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: changed(normalizer=normalizers.NFC()), "NFC normalizer"),
        (with_a_token_that_strips, "finding '<mask>'"),
        (without_a_merge, "cannot stand for its merges"),
        (with_a_space_only_at_first, "other tokens for some texts"),
        (lambda: with_cased_words("tekken", "", r"\p{N}"), "other tokens"),
        (
            lambda: with_cased_words("gpt-4o", f"{LLAMA_3.partition(')')[0]})?", r"\p{N}{1,3}"),
            "other tokens",
        ),
        (with_whole_words, "another rule for the whole words"),
        (lambda: small(chat_template="{{ x_token }}", special_tokens={"x_token": "a"}), "template"),
    ],
)
def test_a_tokenizer_that_would_differ_is_written_only_on_request(tmp_path, make, cause):
    with pytest.raises(cflow.CflowError, match=f"{cause}.*exact_tokens=False"):
        saved(make(), tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match=cause):
        assert cflow.load(saved(make(), tmp_path, exact_tokens=False)).tokenizer


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: small(tokenizer=Tokenizer(models.Unigram([("a", 0.0)], 0))), "it is Unigram"),
        (lambda: changed(pre_tokenizer=split_by(r"\p{N}{1,2}")), "no pre-tokenizer"),
        (lambda: changed(pre_tokenizer=pre_tokenizers.ByteLevel()), "no pre-tokenizer"),
        (lambda: small(eos_ids=(), special_tokens={}), "no end token"),
        (lambda: small().replace(dense_delay=1), "dense_delay=1"),
        (lambda: small().replace(skip_layers=[0]), r"skip_layers=\(0,\)"),
        (lambda: small().replace(wiring=side_by_side), "wiring=side_by_side"),
        (lambda: cflow.random_model(SPEC.replace(qk_norm="head", out_bias=True)), "differs in"),
        (lambda: cflow.random_model(MIXTURE).replace(expert_delay=1), "expert_delay=1"),
        (lambda: cflow.random_model(MIXTURE).replace(top_k=[1, 2]), r"top_k=\(1, 2\)"),
        (lambda: cflow.random_model(MIXTURE).replace(routing="layer_input"), "layer_input"),
        (lambda: cflow.load("standard"), "a dense FFN beside experts"),
        (lambda: cflow.random_model(SPEC, quant="ternary"), "TQ2_0 needs widths"),
    ],
)
def test_what_gguf_cannot_express_is_refused_by_name(tmp_path, make, cause):
    model = make()
    with pytest.raises(cflow.CflowError, match=cause):
        saved(model, tmp_path, exact_tokens=False)
    assert not list(tmp_path.iterdir())


def test_a_tokenizer_that_could_not_be_read_is_not_dropped_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="only token ids"):
        model = small(byte_level("llama-next"))
    with pytest.raises(cflow.CflowError, match=r"could not be read.*llama-next"):
        saved(model, tmp_path)


def test_fewer_experts_are_saved(tmp_path):
    model = cflow.random_model(MIXTURE, quant="f32").replace(top_k=1)
    expected = cflow.reference_logits(model, [3, 4, 5])
    found = cflow.reference_logits(cflow.load(saved(model, tmp_path)), [3, 4, 5])
    np.testing.assert_array_equal(found, expected)


def test_a_save_is_whole_or_not_at_all_and_replaces_only_our_own(tmp_path, monkeypatch):
    model, calls = cflow.random_model(SPEC), []
    path = saved(model, tmp_path, progress=lambda *call: calls.append(call))
    assert calls == sorted(set(calls))
    assert calls[0][0] < calls[-1][0] == calls[-1][1] <= path.stat().st_size
    theirs = write_gguf(tmp_path / "theirs.gguf", byte_level())
    before = {file: file.read_bytes() for file in (path, theirs)}
    other = cflow.random_model(SPEC, quant="q8_0")

    with pytest.raises(ZeroDivisionError):
        cflow.save(other, path, progress=lambda done, total: 1 / 0)
    with pytest.raises(cflow.CflowError, match="is made from"):
        cflow.save(cflow.load(path, quant="q8_0"), path)
    with pytest.raises(cflow.CflowError, match="not written by cflow"):
        cflow.save(other, theirs)
    with pytest.raises(cflow.CflowError, match="no tiles"):
        cflow.save(other, path, tile=(8, 32))
    with monkeypatch.context() as patch:
        full = shutil.disk_usage(tmp_path)._replace(free=1024)
        patch.setattr(shutil, "disk_usage", lambda _: full)
        with pytest.raises(cflow.CflowError, match="only 1 KiB free"):
            cflow.save(other, path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert cflow.load(saved(other, tmp_path)).quant == "q8_0"


def test_convert(tmp_path, capsys):
    cflow.save(changed(normalizer=normalizers.NFC()), tmp_path / "a.cflow")
    command = ["convert", str(tmp_path / "a.cflow"), str(tmp_path / "a.gguf"), "--quant=q8_0"]
    assert main(command) != 0
    assert "--inexact-tokens" in capsys.readouterr().err
    assert main([*command, "--inexact-tokens"]) == 0
    assert cflow.load(tmp_path / "a.gguf").quant == "q8_0"
    assert_tokens(tmp_path / "a.gguf", [small().tokenizer.encode("it's 23").ids], ["it's 23"])


@pytest.mark.parametrize("quant", [None, "q8_0", "q4_0"])
def test_llama_cpp_runs_smollm2_as_we_do(tmp_path, hub_model, story, quant):
    import transformers

    source = hub_model()
    model = source.replace(quant=quant)
    path = saved(model, tmp_path)
    texts = [*awkward_texts(1000, ["<|im_start|>", "<|im_end|>", "def f(x):"]), story]
    assert_tokens(path, [source.tokenizer.encode(text).ids for text in texts], texts)

    peer = peer_of(path, n_ctx=512, logits_all=True)
    judge = transformers.AutoTokenizer.from_pretrained(folder_of(source))
    chat = judge.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    assert chat_in(peer, CHAT) == chat

    ids = source.tokenizer.encode(chat + story).ids[:256]
    peer.eval(ids)
    with cflow.Engine(model, threads=1) as engine:
        both = engine.logits(ids), peer.scores[: len(ids)]
    ours, theirs = (torch.from_numpy(logits).double().log_softmax(1) for logits in both)
    kl = float((ours.exp() * (ours - theirs)).sum(1).mean())
    print(f"{model.quant}: a KL of {kl:.2g} over {len(ids)} tokens")
    assert kl < 0.02
    reply = peer.create_chat_completion(CHAT, max_tokens=8, temperature=0)
    assert reply["usage"]["prompt_tokens"] == len(source.tokenizer.encode(chat).ids)
    assert "blue" in reply["choices"][0]["message"]["content"]
