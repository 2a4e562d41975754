"""`log_likelihood`, against transformers and against one plain pass over each pair."""

import dataclasses

import numpy as np
import pytest
import torch

import cflow
from vocabularies import sentence_piece, with_text

CONTEXT = "Once upon a time there was a little"


@pytest.fixture(scope="module")
def twins(tmp_path_factory, shipped):
    """A small Llama without a start token, and a function that scores ids with transformers."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, vocab_size=2048, initializer_range=0.2, eos_token_id=0
    )
    llama, folder = transformers.LlamaForCausalLM(config).eval(), tmp_path_factory.mktemp("llama")
    llama.save_pretrained(folder)
    shipped.tokenizer.save(str(folder / "tokenizer.json"))

    def judge(context, continuation):
        with torch.inference_mode():
            logits = llama(torch.tensor([context + continuation])).logits[0, len(context) - 1 : -1]
        total = logits.log_softmax(1)[range(len(continuation)), continuation].sum()
        return pytest.approx(float(total), abs=2e-3)

    return cflow.load(folder), judge


def ids_of(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False).ids


def with_card(model, **changes):
    card = dataclasses.replace(model.card, **changes)
    return cflow.Model(model.spec, model.weights, model.tokenizer, card)


@pytest.fixture
def sequences(monkeypatch):
    """Every sequence that an engine makes from now on."""
    made, make = [], cflow.Engine.sequence
    monkeypatch.setattr(cflow.Engine, "sequence", lambda e: made.append(make(e)) or made[-1])
    return made


def test_each_sum_is_that_of_transformers_in_the_order_given(twins, story):
    model, judge = twins
    long = " " + " ".join(story.split()[:90])  # several steps
    pairs = [(CONTEXT, " girl"), ("Tom", long), (CONTEXT, " dog. He ran"), ("Once upon", " a time")]
    pairs += [pairs[0], (CONTEXT + " dog", " who")]
    expected = [judge(ids_of(model, a), ids_of(model, b)) for a, b in pairs]
    assert cflow.log_likelihood(model, pairs) == expected
    as_ids = ([ids_of(model, text) for text in pair] for pair in pairs)
    assert cflow.log_likelihood(model, as_ids) == expected


def test_the_boundary_does_not_change_the_tokens(twins):
    model, judge = twins
    context, girl = ids_of(model, "There was a"), ids_of(model, " girl")
    assert len(girl) == 1
    pairs = [("There was a", " girl"), ("There was a ", "girl"), ("There was a gi", "rl")]
    assert cflow.log_likelihood(model, pairs) == [judge(context, girl)] * 3
    expected = judge(context, ids_of(model, "\nTom"))
    assert cflow.log_likelihood(model, [("There was a\n", "Tom")]) == [expected]


def test_sentence_piece_puts_no_space_before_a_continuation(twins):
    model, judge = with_text(twins[0], sentence_piece()), twins[1]
    context, whole = ids_of(model, "the"), ids_of(model, "the, and")
    assert whole[len(context) :] != ids_of(model, ", and")
    expected = judge([1, *context], whole[len(context) :])
    assert cflow.log_likelihood(model, [("the", ", and")]) == [expected]


def test_empty_texts_and_the_start_token(twins):
    model, judge = twins
    tom, ran = ids_of(model, "Tom"), ids_of(model, " ran")
    found = cflow.log_likelihood(model, [("", "Tom"), (" ", "ran"), ("Tom ", ""), ("", "")])
    assert found == [judge([0], tom), judge([0], ran), 0, 0]
    assert cflow.log_likelihood(model, []) == []
    named = with_card(model, special_tokens={"bos_token": model.tokenizer.id_to_token(7)})
    found = cflow.log_likelihood(named, [("", "Tom"), ("Tom", " ran")])
    assert found == [judge([7], tom), judge(tom, ran)]
    pairs = [("Tom", " ran"), ("<|endoftext|>Tom", " ran"), ("", "Tom")]
    found = cflow.log_likelihood(with_card(model, start_id=0), pairs)
    assert found == [judge([0, *tom], ran), judge([0, *tom], ran), judge([0], tom)]
    with pytest.raises(cflow.CflowError, match="no start or end token"):
        cflow.log_likelihood(with_card(model, eos_ids=()), [("", "Tom")])


def test_a_long_pair_is_refused_or_loses_its_beginning_but_not_its_start_token(twins):
    model, judge = twins
    context, girl = ids_of(model, CONTEXT), ids_of(model, " girl.")
    for start_id, kept in ((None, context[-4:]), (0, [0, *context[-3:]])):
        given = with_card(model, start_id=start_id), [(CONTEXT, " girl."), ("a", ".")]
        with pytest.raises(cflow.CflowError, match="1 of 2 pairs are longer than the context of 5"):
            cflow.log_likelihood(*given, context=5)
        found = cflow.log_likelihood(*given, context=5, truncate=True)
        assert found[0] == judge(kept, girl)
    with pytest.raises(cflow.CflowError, match="A continuation has 8 tokens"):
        cflow.log_likelihood(model, [("", CONTEXT)], context=7)


def test_only_what_greedy_decoding_writes_is_greedy(shipped):
    with cflow.Engine(shipped, threads=1) as engine:
        words = [token.text for token in engine.generate(CONTEXT, max_tokens=4)]
    texts = ["".join(words), words[0], "".join(words[:3]) + " upon", " upon a time"]
    pairs = [(CONTEXT, text) for text in texts]
    scores = cflow.log_likelihood(shipped, pairs, with_greedy=True, threads=1)
    assert [is_greedy for _, is_greedy in scores] == [True, True, False, False]
    assert [total for total, _ in scores] == cflow.log_likelihood(shipped, pairs, threads=1)


def test_what_contexts_have_in_common_is_computed_once(shipped, sequences):
    examples, answers = list(range(10, 110)), [[7], [8, 9, 10], [11, 12]]
    pairs = [([*examples, *end], answer) for answer in answers for end in ([1, 2], [3, 4, 5])]
    calls = []
    cflow.log_likelihood(shipped, pairs, threads=1, progress=lambda *call: calls.append(call))
    # An answer's last token is only predicted, and does not go through the model.
    assert sum(one.computed_tokens for one in sequences) == 100 + 2 + 3 + 2 * (0 + 2 + 1)
    assert calls[-1] == (12, 12)


def test_a_state_that_cannot_go_back_gives_the_same_sums():
    from cflow.model.presets import PRESETS

    specs = (cflow.preset(name, size="tiny") for name in PRESETS)
    model = cflow.random_model(next(s for s in specs if s.graph.rewind_positions == 0))
    pairs = [([1, 2, 3], [4, 5, 6]), ([1, 2, 3], [7, 8]), ([1, 2, 9], [4])]
    alone = [cflow.log_likelihood(model, [pair], threads=1)[0] for pair in pairs]
    np.testing.assert_array_equal(cflow.log_likelihood(model, pairs, threads=1), alone)


@pytest.mark.parametrize(
    ("pairs", "options", "cause"),
    [
        (("The sky is", " blue"), {}, "Each pair must be"),
        (["ab"], {}, "Each pair must be"),
        ([("a", [1])], {}, "Each pair must be"),
        ([("a", "b", "c")], {}, "Each pair must be"),
        (None, {}, "list of pairs"),
        ([([1], [2, 99999])], {}, "out of range"),
        ([("a", "b")], {"context": 0}, "context must be"),
        ([("a", "b")], {"thread": 1}, "thread"),
        ([("a", "b")], {"progress": True}, "progress must be a function"),
    ],
)
def test_bad_input_is_named(shipped, pairs, options, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.log_likelihood(shipped, pairs, **options)
