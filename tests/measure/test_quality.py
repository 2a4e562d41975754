"""The losses behind a perplexity, and the stories that the workbench scores."""

import numpy as np
import pytest

import cflow
from cflow.host.files import bundled_folder
from cflow.measure.quality import scored_windows, window_losses
from cflow.text.corpus import SEPARATOR, halves, read_documents

STORIES = bundled_folder("data") / "stories.txt"


def test_each_window_has_its_own_loss_and_they_add_up_to_the_perplexity(shipped):
    text = read_documents(STORIES)[:2]
    losses = window_losses(shipped, text, context=100)
    with cflow.Engine(shipped) as engine:
        for loss, (ids, _) in zip(losses, scored_windows(shipped, text, 100, None), strict=True):
            odds = np.exp(engine.logits(ids[:-1]).astype(float))
            right = odds[np.arange(len(odds)), ids[1:]] / odds.sum(axis=1)
            assert loss[:2] == pytest.approx((-np.log(right).sum(), len(right)), rel=1e-4)
    nats, tokens, text_bytes = np.sum(losses, axis=0)
    assert (len(losses), text_bytes) == (4, pytest.approx(sum(map(len, text))))
    whole = cflow.perplexity(shipped, text, context=100)
    assert whole.tokens == tokens
    assert whole.perplexity == pytest.approx(np.exp(nats / tokens))
    assert whole.bits_per_byte == pytest.approx(nats / np.log(2) / text_bytes)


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
