"""No long text reaches a tokenizer whole, and its tokens are those of the whole all the same."""

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import cflow
from cflow.measure.windows import cut_documents, scored_windows
from cflow.text.corpus import SEPARATOR, pieces
from cflow.text.prompts import document_ids, prompt_ids
from cflow.training.data import token_stream, train_tokenizer


class Watched:
    """A tokenizer that records the length of each text."""

    def __init__(self, tokenizer):
        self.tokenizer, self.lengths = tokenizer, []

    def encode(self, text, **options):
        self.lengths.append(len(text))
        return self.tokenizer.encode(text, **options)


@pytest.fixture
def watched(shipped):
    return cflow.Model(shipped.spec, shipped.weights, Watched(shipped.tokenizer), shipped.card)


@pytest.fixture
def messy(story, monkeypatch):
    """A text that is cut in dozens of awkward places."""
    monkeypatch.setattr("cflow.text.corpus._PIECE_CHARACTERS", 150)
    words = [*story.split()[:200], *["\n", "\n\n", "  ", "1234567", "日本語", "🙂", SEPARATOR] * 9]
    text = " ".join(np.random.default_rng(0).choice(words, 2000))
    assert len(list(pieces(text))) > 50
    return text


@pytest.mark.parametrize("words", ["A dog ran. ", "x"])
def test_a_long_prompt_is_refused_from_its_beginning(watched, words):
    with pytest.raises(cflow.CflowError, match="too long"):
        prompt_ids(watched, words * 4_000_000, 2048)
    assert sum(watched.tokenizer.lengths) < 50_000


def test_a_long_prompt_that_just_fits_keeps_its_tokens(shipped):
    text = "Once upon a time there was a little dog. " * 1000
    ids = [shipped.card.start_id, *shipped.tokenizer.encode(text).ids]
    assert prompt_ids(shipped, text, len(ids)) == ids
    with pytest.raises(cflow.CflowError, match=f"it has {len(ids):,} tokens"):
        prompt_ids(shipped, text, len(ids) - 1)


@pytest.mark.parametrize("ids", [range(10**9), range(10**30), np.broadcast_to(1, 10**12)])
def test_too_many_ids_are_refused_without_reading_them(shipped, ids):
    with pytest.raises(cflow.CflowError, match="too long"):
        prompt_ids(shipped, ids, 2048)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "tokens that span words"])
def test_a_document_in_pieces_has_the_tokens_of_the_whole(shipped, messy, kind):
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "sentencepiece":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        tokenizer.normalizer = normalizers.Prepend("▁")
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<s>", "</s>", SEPARATOR])
    tokenizer.train_from_iterator([messy], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    model = cflow.Model(shipped.spec, shipped.weights, tokenizer)
    assert list(document_ids(model, messy)) == tokenizer.encode(messy).ids


def test_scoring_tokenises_in_pieces_and_calibration_only_what_it_uses(watched, shipped):
    text = "Once upon a time there was a little dog. " * 2000
    ids = [shipped.card.start_id, *shipped.tokenizer.encode(text).ids]
    lengths = watched.tokenizer.lengths
    share = len(text) * 100 / (len(ids) - 1)
    documents = cut_documents(watched, [text], 512, 100, count_bytes=True)
    assert list(documents) == [([ids[:101]], share)]
    assert max(lengths) < 10_000
    lengths.clear()
    assert scored_windows(watched, [text], 512, 100) == [ids[:101]]
    assert sum(lengths) < 20_000


def test_training_on_pieces_gives_the_tokenizer_and_tokens_of_the_whole(messy, monkeypatch):
    documents = [messy, "", "The end."]
    tokenizer = train_tokenizer(documents, 400)
    whole = [token for text in documents for token in (*tokenizer.encode(text).ids, 0)]
    assert token_stream(documents, tokenizer).tolist() == [0, *whole]
    monkeypatch.setattr("cflow.training.data.pieces", lambda document: [document])
    assert train_tokenizer(documents, 400).to_str() == tokenizer.to_str()


def test_a_text_that_cannot_be_cut_is_refused_if_memory_is_short(shipped, monkeypatch):
    monkeypatch.setattr("cflow.host.limits.available_bytes", lambda: 300_000_000)
    with pytest.raises(cflow.CflowError, match="4,000,000 characters at once"):
        cflow.perplexity(shipped, ["x" * 4_000_000])
    with pytest.raises(cflow.CflowError, match="4,000,000 characters at once"):
        train_tokenizer(["x" * 4_000_000], 300)


@pytest.mark.parametrize("repeats", [1, 100_000])
def test_a_text_in_place_of_a_path_is_explained_and_not_echoed(shipped, repeats):
    with pytest.raises(cflow.CflowError, match=r"list of strings: \[text\]") as caught:
        cflow.perplexity(shipped, "Some text. " * repeats)
    assert len(str(caught.value)) < 250
