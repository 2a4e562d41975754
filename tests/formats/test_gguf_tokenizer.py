"""How a GGUF file turns text into tokens, and where its replies end. llama.cpp is the judge."""

import os

import pytest

import cflow
from cflow.formats.gguf.tokenizer import text_from_gguf
from cflow.text.prompts import prompt_ids
from cflow.text.splitting import SPLITTINGS
from vocabularies import (
    CONTROL,
    NORMAL,
    USER_DEFINED,
    awkward_texts,
    byte_level,
    dictate,
    sentence_piece,
    sentence_piece_by_merges,
    with_text,
    write_gguf,
)

ADDED = {"<|user|>": CONTROL, "<think>": USER_DEFINED, "\t\t": USER_DEFINED, "<|im_end|>": NORMAL}
TEXTS = awkward_texts(150, [*ADDED, " unmerged", "<s>", "</s>", "<unk>"])


@pytest.fixture
def judge(tmp_path):
    """Gives llama.cpp's ids for each text, and the set of the tokens at which it stops."""
    peer = __import__("llama_cpp") if os.environ.get("CI") else pytest.importorskip("llama_cpp")

    def ask(header, texts=TEXTS):
        path = str(write_gguf(tmp_path / "judged.gguf", header))
        parameters = peer.llama_model_default_params()
        parameters.vocab_only = True
        model = peer._internals.LlamaModel(path_model=path, params=parameters, verbose=False)
        ids = [model.tokenize(text.encode(), add_bos=True, special=True) for text in texts]
        ends = {n for n in range(model.n_vocab()) if peer.llama_vocab_is_eog(model.vocab, n)}
        model.close()
        return ids, ends

    return ask


def ours(header, texts=TEXTS):
    tokenizer, card = text_from_gguf(header.get)
    return [tokenizer.encode(text).ids for text in texts], set(card.eos_ids)


def named(header, ids):
    return [header["tokenizer.ggml.tokens"][n] for n in ids]


_ONE_OF_EACH = {splitting: name for name, splitting in reversed(SPLITTINGS.items())}.values()


@pytest.mark.parametrize(
    "pre",
    [
        pytest.param(pre, marks=() if pre in _ONE_OF_EACH else pytest.mark.slow)
        for pre in SPLITTINGS
    ],
)
def test_each_pre_tokenizer(judge, pre):
    header = byte_level(pre, ADDED)
    assert ours(header) == judge(header)


@pytest.mark.parametrize(
    ("alias", "pieces"),
    [("deepseek-r1-qwen", ["2", "3"]), ("smaug-bpe", ["23"]), ("falcon3", ["<|start|>", "23"])],
)
def test_an_alias_keeps_the_tokenizer(tmp_path, alias, pieces):
    model = cflow.load(write_gguf(tmp_path / "model.gguf", byte_level(alias)))
    assert model.tokenizer.encode("23").tokens == pieces


def test_a_file_that_names_no_pre_tokenizer_takes_ids_and_no_text(tmp_path):
    with pytest.warns(UserWarning, match="does not name its pre-tokenizer"):
        model = cflow.load(write_gguf(tmp_path / "model.gguf", byte_level(None)))
    with cflow.Engine(model, threads=1) as engine:
        assert len(engine.logits([1, 2])) == 2
        with pytest.raises(cflow.CflowError, match="token ids"):
            engine.logits("the")


def test_a_start_token_that_has_no_id_is_not_dropped():
    with pytest.warns(UserWarning, match="needs a start token"):
        assert text_from_gguf(byte_level("llama-bpe", bos_token_id=-1).get)[0] is None


def test_an_embedded_tokenizer_gets_the_start_token_that_the_header_asks_for():
    whole = {"tokenizer.huggingface.json": text_from_gguf(byte_level().get)[0].to_str()}
    tokenizer, _ = text_from_gguf((byte_level(add_bos_token=True) | whole).get)
    assert tokenizer.encode("the").tokens == ["<|start|>", "the"]


def test_a_recorded_repetition_penalty_is_kept():
    header = byte_level() | {"general.sampling.penalty_repeat": 1.25}
    assert text_from_gguf(header.get)[1].generation == {"repetition_penalty": 1.25}


def test_an_unknown_pre_tokenizer_is_not_guessed():
    with pytest.warns(UserWarning, match=r"llama-next\) is not implemented"):
        tokenizer, card = text_from_gguf(byte_level("llama-next").get)
    assert tokenizer is None
    assert card.eos_ids


@pytest.mark.parametrize(
    "make",
    [
        lambda: sentence_piece(ADDED),
        lambda: sentence_piece(ADDED, add_bos_token=False, add_eos_token=True),
        lambda: sentence_piece({"  ": USER_DEFINED, "\n": USER_DEFINED}, add_space_prefix=False),
        lambda: byte_level("llama-bpe", add_bos_token=False),
        lambda: byte_level("qwen2", add_bos_token=True, add_eos_token=True),
        lambda: sentence_piece_by_merges(ADDED),
        lambda: sentence_piece_by_merges(ADDED, add_bos_token=False),
    ],
    ids=["Llama 2", "only an end", "Gemma 3", "no start", "both ends", "Gemma 4", "early"],
)
def test_starts_spaces_and_added_tokens(judge, make):
    assert ours(make()) == judge(make())


def test_phi_3s_tokens_take_the_spaces_after_them(judge):
    """Ours also take a no-break space, as in transformers. llama.cpp knows only ASCII's spaces."""
    header = sentence_piece(dict.fromkeys(("<|user|>", "<|endoftext|>"), CONTROL))
    texts = [f"{token} \n the" for token in ("<|user|>", "<|endoftext|>", "</s>", "x<s>", "<unk>")]
    phi = header | {"general.name": "Phi3"}
    assert ours(phi, texts) == judge(phi, texts) != judge(header, texts)


@pytest.mark.parametrize(
    ("added", "settings"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|start_header_id|>"], {}),
        (["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|fim_pad|>", "<|file_sep|>"], {}),
        (["<end_of_turn>", "<eos>", "<｜end▁of▁sentence｜>", "</s>", "<reponame>"], {}),
        (["<|end|>", "<|return|>", "<|call|>"], {}),
        (["<|end|>", "<|return|>", "<|call|>"], {"eot_token_id": 1503}),  # which is <|end|>
        (["<turn|>", "<|tool_response>", "<eos>", "<channel|>"], {}),
        (["<|end|>"], {"eot_token_id": 7, "eom_token_id": 8, "fim_sep_token_id": 9}),
    ],
)
def test_every_end_token(judge, added, settings):
    header = byte_level(added=dict.fromkeys(added, CONTROL), **settings)
    assert ours(header)[1] == judge(header)[1]


def test_the_declared_end_still_separates_documents_and_html_is_no_end():
    header = byte_level(added={"</s>": NORMAL}, eom_token_id=5)
    ends = text_from_gguf(header.get)[1].eos_ids
    assert ends == (header["tokenizer.ggml.eos_token_id"], 5)


@pytest.mark.parametrize("ending", ["<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"])
def test_a_reply_stops_at_the_end_of_its_turn(tmp_path, monkeypatch, ending):
    header = byte_level(added={ending: CONTROL})
    header["tokenizer.chat_template"] = "{{ messages[-1].content }}" + ending
    model = cflow.load(write_gguf(tmp_path / "model.gguf", header))
    dictate(monkeypatch, model.tokenizer.encode(f"the end{ending}and more<|stop|>").ids)
    with cflow.Engine(model, threads=1) as engine:
        assert "".join(token.text for token in engine.generate("x", chat=True)) == "the end"


def test_a_chat_has_one_start_token(shipped):
    header = byte_level("llama-bpe") | {"tokenizer.chat_template": "{{ bos_token }}x"}
    for chat in (False, True):
        ids = prompt_ids(with_text(shipped, header), "x", 99, chat=chat)
        assert named(header, ids) == ["<|start|>", "x"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sentence_piece(eos_token_id=9999), "eos token, 9999, is not in its vocabulary"),
        (lambda: byte_level(merges=None), "no merges"),
        (lambda: byte_level(merges=["no such"]), "inconsistent"),
        (lambda: byte_level(token_type=[1]), "only 1 token types"),
        (lambda: sentence_piece(scores=[0.0]), "only 1 scores"),
    ],
)
def test_a_broken_vocabulary_is_refused(tmp_path, make, message):
    with pytest.raises(cflow.CflowError, match=message):
        cflow.load(write_gguf(tmp_path / "model.gguf", make()))
