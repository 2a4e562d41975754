"""The losses behind a perplexity, and the stories that the workbench scores."""

import numpy as np
import pytest

import cflow
from cflow.host.files import bundled_folder
from cflow.measure.windows import scored_windows
from cflow.text.corpus import SEPARATOR, halves, read_documents

STORIES = bundled_folder("data") / "stories.txt"


def test_each_token_has_its_own_loss_and_they_add_up_to_the_perplexity(shipped):
    text = read_documents(STORIES)[:2]
    windows, losses = scored_windows(shipped, text, 100, None), []
    with cflow.Engine(shipped) as engine:
        for ids in windows:
            odds = np.exp(engine.logits(ids[:-1]).astype(float))
            losses += list(-np.log(odds[np.arange(len(odds)), ids[1:]] / odds.sum(axis=1)))
    whole = cflow.perplexity(shipped, text, context=100)
    ours = np.concatenate([document.losses for document in whole.documents])
    assert ours == pytest.approx(losses, abs=1e-5)
    assert (len(windows), whole.tokens) == (4, len(losses))
    assert whole.perplexity == pytest.approx(np.exp(np.mean(losses)))
    assert whole.bits_per_byte == pytest.approx(sum(losses) / np.log(2) / sum(map(len, text)))


def test_every_instrument_gives_a_token_the_same_log_probability(shipped):
    text = read_documents(STORIES)[:1]
    score, traced = cflow.perplexity(shipped, text), cflow.trace(shipped, text)
    assert list(-traced.tokens.log_probability[1:]) == list(score.documents[0].losses)
    assert cflow.divergence(shipped, shipped, text).perplexity == score.perplexity


def test_the_stories_are_as_their_readme_says():
    stories = read_documents(STORIES)
    assert len(set(stories)) == STORIES.read_text(encoding="ascii").count(f"\n{SEPARATOR}\n") == 24
    assert all(110 <= len(story.split()) <= 150 for story in stories)
    result = cflow.perplexity(cflow.load("standard"), STORIES)
    assert (result.tokens, result.perplexity) == (3960, pytest.approx(26.5, abs=0.1))


def test_the_bundled_texts_have_names_but_a_users_file_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_documents("stories") == read_documents(STORIES)
    mixed = read_documents("mixed")
    calibration, held_out = halves("mixed")
    assert len(set(mixed)) == 48 == 2 * len(held_out)
    assert sorted(calibration + held_out) == sorted(mixed)
    assert "".join(mixed).isascii()
    (tmp_path / "mixed").write_text("My own text.")
    assert read_documents("mixed") == ["My own text."]
    with pytest.raises(cflow.CflowError, match="at least two documents"):
        halves("mixed")


def test_every_window_begins_with_the_start_token(shipped):
    text = read_documents(STORIES)[0]
    ids, nats = shipped.tokenizer.encode(text).ids, 0.0
    with cflow.Engine(shipped) as engine:
        for start in range(0, len(ids), 50):
            window = ids[start : start + 50]
            logits = engine.logits([shipped.card.start_id, *window[:-1]]).astype(float)
            nats += (np.logaddexp.reduce(logits, axis=1) - logits[range(len(window)), window]).sum()
    expected = pytest.approx(np.exp(nats / len(ids)), rel=1e-4)
    assert cflow.perplexity(shipped, [text], context=50).perplexity == expected
    assert cflow.divergence(shipped, shipped, [text], context=50).perplexity == expected


def test_default_windows_stop_at_the_trained_length(shipped):
    short, text = shipped.replace(trained_context=24), read_documents(STORIES)[:1]
    changed = shipped.replace(top_k=1)
    for measure in (
        lambda model, **given: cflow.perplexity(model, text, **given).perplexity,
        lambda model, **given: cflow.divergence(changed, model, text, **given).kl,
        lambda model, **given: cflow.divergence(model, changed, text, **given).kl,
        lambda model, **given: cflow.sensitivity(model, text, top_k=1, layers=[1], **given).kl[0],
        lambda model, **given: cflow.trace(model, text, **given).tokens.log_probability.sum(),
        lambda model, **given: cflow.expert_hits(model, text, **given).hit_rate(300_000),
    ):
        assert measure(short) == measure(shipped, context=24) != measure(shipped)
        assert measure(short, context=512) == measure(shipped)
