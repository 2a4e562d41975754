"""The tokenizer files of a Hugging Face folder, old and new. transformers is the judge."""

import json

import pytest
import sentencepiece

import cflow
from cflow.formats.gguf.tokenizer import text_from_gguf
from cflow.formats.hf.tokenizer import text_from_folder
from vocabularies import CONTROL, awkward_texts, byte_level, sentence_piece, sentence_piece_model

TEXTS = awkward_texts(150, ["<|endoftext|>", "<|im_end|>", "<tool>", "<s>", "</s>", " unmerged"])
SIZE = 1504  # of the byte-level vocabulary, with <|endoftext|>


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def write_bytes_vocabulary(folder, older=False):
    header = byte_level(added={"<|endoftext|>": CONTROL})
    tokenizer = text_from_gguf(header.get)[0]
    if older:
        tokenizer.model.save(str(folder))
    else:
        tokenizer.save(str(folder / "tokenizer.json"))


def assert_agrees(folder, model_type, texts=TEXTS):
    from transformers import AutoTokenizer

    write(folder, config={"model_type": model_type})
    judge = AutoTokenizer.from_pretrained(folder)
    tokenizer, card = text_from_folder(folder, {"model_type": model_type})
    for text in texts:
        ids = judge.encode(text)
        assert tokenizer.encode(text).ids == ids, text
        assert tokenizer.decode(ids) == judge.decode(ids, skip_special_tokens=True), text
    assert judge.eos_token_id is None or judge.eos_token_id in card.eos_ids


def listed(**flags):
    tokens = [{"content": "<|im_end|>", "special": True} | flags, {"content": "<tool>"}]
    return {"added_tokens_decoder": dict(enumerate(tokens, SIZE)), "eos_token": "<|im_end|>"}


OLDEST = {
    "added_tokens": {"<tool>": SIZE + 1, "<|im_end|>": SIZE},
    "special_tokens_map": {"eos_token": {"content": "<|im_end|>"}},
}


@pytest.mark.parametrize(
    ("model_type", "files"),
    [
        ("gpt2", {}),
        ("gpt2", OLDEST),
        ("gpt2", {"tokenizer_config": {"add_bos_token": True, "add_prefix_space": True}}),
        ("gpt_neox", {"tokenizer_config": {"pad_token": None}}),
        ("qwen2", {"tokenizer_config": listed()}),
        ("llama", {"tokenizer_config": {"tokenizer_class": "GPT2Tokenizer"} | listed(rstrip=True)}),
    ],
)
def test_a_vocabulary_with_merges(tmp_path, model_type, files):
    write_bytes_vocabulary(tmp_path, older=True)
    write(tmp_path, **files)
    assert_agrees(tmp_path, model_type)


def test_qwen3_5_splits_by_its_own_rule_though_its_folder_names_qwen2s(tmp_path):
    from transformers import Qwen3_5Tokenizer

    write_bytes_vocabulary(tmp_path, older=True)
    write(tmp_path, tokenizer_config={"tokenizer_class": "Qwen2Tokenizer"})
    judge = Qwen3_5Tokenizer(str(tmp_path / "vocab.json"), str(tmp_path / "merges.txt"))
    tokenizer, _ = text_from_folder(tmp_path, {"model_type": "qwen3_5", "text_config": {}})
    assert [tokenizer.encode(text).ids for text in TEXTS] == [judge.encode(text) for text in TEXTS]


def test_older_files_as_windows_saves_them(tmp_path):
    write_bytes_vocabulary(tmp_path, older=True)
    expected = text_from_folder(tmp_path, {"model_type": "gpt2"})[0].to_str()
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8") + "\n", encoding="utf-8-sig", newline="\r\n")
    assert text_from_folder(tmp_path, {"model_type": "gpt2"})[0].to_str() == expected


def test_the_splitting_is_not_guessed(tmp_path):
    write_bytes_vocabulary(tmp_path, older=True)
    with pytest.warns(UserWarning, match="only token ids.* no tokenizer_class"):
        assert text_from_folder(tmp_path, {"model_type": "llama"})[0] is None


def test_the_error_for_text_says_why_there_is_no_tokenizer(tmp_path):
    write_bytes_vocabulary(tmp_path, older=True)
    with pytest.warns(UserWarning, match="only token ids"):
        card = text_from_folder(tmp_path, {"model_type": "llama"})[1]
    model = cflow.random_model(cflow.preset("standard", size="tiny"))
    model.card = card
    cflow.save(model, tmp_path / "model.cflow")
    with (
        cflow.Engine(cflow.load(tmp_path / "model.cflow")) as engine,
        pytest.raises(cflow.CflowError, match=r"has no tokenizer\. .* no tokenizer_class"),
    ):
        engine.generate("Hi")


@pytest.mark.parametrize("files", [OLDEST, {"tokenizer_config": listed(lstrip=True)}])
def test_tokens_that_tokenizer_json_lacks(tmp_path, files):
    write_bytes_vocabulary(tmp_path)
    write(tmp_path, **files)
    assert_agrees(tmp_path, "granite")


@pytest.mark.parametrize("space_first", [True, False])
def test_a_sentence_piece_model_gives_the_ids_of_its_own_library(tmp_path, space_first):
    model = sentence_piece_model(add_dummy_prefix=space_first)
    (tmp_path / "tokenizer.model").write_bytes(model)
    tokenizer, card = text_from_folder(tmp_path, {"model_type": "mistral"})
    judge = sentencepiece.SentencePieceProcessor(model_proto=model)
    for text in awkward_texts(300):
        assert tokenizer.encode(text).ids == judge.encode(text, add_bos=True), text
    assert card.eos_ids == (judge.eos_id(),)


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("llama", {"legacy": True}),
        ("llama", {"add_prefix_space": False}),
        ("mistral", {}),
        ("mistral", {"legacy": False}),
        ("phi3", {"legacy": False}),
    ],
)
def test_the_spaces_of_llamas_class(tmp_path, model_type, settings, older):
    if older:
        (tmp_path / "tokenizer.model").write_bytes(sentence_piece_model())
    else:
        text_from_gguf(sentence_piece().get)[0].save(str(tmp_path / "tokenizer.json"))
    usual = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    write(tmp_path, tokenizer_config=usual | settings)
    assert_agrees(tmp_path, model_type)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("tokenizer.model", lambda: b"IQ== 0\nIg== 1\n", "not a SentencePiece model"),
        ("tokenizer.model", lambda: sentence_piece_model()[:999], "cut short"),
        ("tokenizer.model", lambda: sentence_piece_model(model_type="char"), "not of the BPE"),
        (
            "tokenizer.model",
            lambda: sentence_piece_model(remove_extra_whitespaces=True),
            "rewrites",
        ),
        ("vocab.json", lambda: b"{}", "not enough"),
    ],
)
def test_files_that_are_not_read_are_named(tmp_path, name, content, reason):
    (tmp_path / name).write_bytes(content())
    with pytest.warns(UserWarning, match=f"no tokenizer.json, .*{reason}"):
        assert text_from_folder(tmp_path, {})[0] is None


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"added_tokens": {"<tool>": SIZE + 5}}, f"token {SIZE + 5}, but .* {SIZE}"),
        ({"tokenizer_config": {"add_bos_token": True}}, "start token, and names none"),
    ],
)
def test_files_that_disagree_give_no_tokenizer(tmp_path, files, message):
    write_bytes_vocabulary(tmp_path)
    write(tmp_path, **files)
    with pytest.warns(UserWarning, match=message):
        assert text_from_folder(tmp_path, {})[0] is None


@pytest.mark.parametrize("has_start", [False, True])
@pytest.mark.parametrize("has_end", [False, True])
@pytest.mark.parametrize("named", [{"bos_token": "<|start|>"}, {}])
def test_a_start_token_that_is_asked_for_comes_once(tmp_path, has_start, has_end, named):
    header = byte_level(add_bos_token=has_start, add_eos_token=has_end)
    text_from_gguf(header.get)[0].save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, tokenizer_config={"add_bos_token": True} | named)
    config = {} if named else {"bos_token_id": header["tokenizer.ggml.bos_token_id"]}
    tokens = text_from_folder(tmp_path, config)[0].encode("the").tokens
    assert tokens == ["<|start|>", "the", *["<|stop|>"] * has_end]


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_unified"])
def test_gemma_4_gets_a_start_token_as_from_its_gguf(tmp_path, model_type):
    text_from_gguf(byte_level(add_bos_token=False).get)[0].save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, tokenizer_config={"bos_token": "<|start|>"})
    tokenizer, _ = text_from_folder(tmp_path, {"model_type": model_type, "text_config": {}})
    assert tokenizer.encode("the").tokens == ["<|start|>", "the"]


def test_no_template_is_guessed_among_several(tmp_path):
    write(tmp_path, tokenizer_config={"chat_template": [{"name": "rag", "template": "x"}]})
    with pytest.warns(UserWarning, match="'default'"):
        assert text_from_folder(tmp_path, {})[1].chat_template is None


def test_the_rules_of_generation_come_from_their_own_file_or_else_from_the_config(tmp_path):
    config = {"repetition_penalty": 1.3, "text_config": {"suppress_tokens": [4]}}
    rules = text_from_folder(tmp_path, config)[1].generation
    assert rules == {"repetition_penalty": 1.3, "suppress_tokens": [4]}
    write(tmp_path, generation_config={"stop_strings": ["END"], "do_sample": True})
    assert text_from_folder(tmp_path, config)[1].generation == {"stop_strings": ["END"]}


@pytest.mark.parametrize(
    ("files", "others"),
    [
        ({}, ()),
        ({"generation_config": {"eos_token_id": [SIZE, 1600]}}, (1600,)),
        ({"tokenizer_config": {"eos_token": "<|stop|>"}}, (SIZE - 2,)),
        ({"tokenizer_config": {"extra_special_tokens": {"eot_token": "<|stop|>"}}}, (SIZE - 2,)),
        ({"special_tokens_map": {"eos_token": {"content": "<|stop|>"}}}, (SIZE - 2,)),
        ({"tokenizer_config": {"chat_template": "<|start|>x<|endoftext|>"}}, (SIZE - 1,)),
    ],
)
def test_every_end_token_and_the_configs_first(tmp_path, files, others):
    write_bytes_vocabulary(tmp_path)
    write(tmp_path, **files)
    assert text_from_folder(tmp_path, {"eos_token_id": SIZE})[1].eos_ids == (SIZE, *others)


def test_where_a_template_is_found(tmp_path):
    def found():
        return text_from_folder(tmp_path, {})[1].chat_template

    write(tmp_path, chat_template={"chat_template": "last"})
    assert found() == "last"
    choices = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "second"}]
    write(tmp_path, tokenizer_config={"chat_template": choices})
    assert found() == "second"
    (tmp_path / "chat_template.jinja").write_text("first")
    assert found() == "first"


@pytest.mark.parametrize("stated", ["2", 2.5, [[2], None]])
def test_an_end_token_that_is_no_id_is_refused(tmp_path, stated):
    with pytest.raises(cflow.CflowError):
        text_from_folder(tmp_path, {"eos_token_id": stated})
