"""Speculation gives the tokens of plain decoding, and leaves a sequence as that would."""

import dataclasses
import gc
import math
import random
import threading
import weakref
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import cflow
from cflow.runtime.draft.speculation import Speculator
from cflow.weights.model import Model
from cflow.weights.packing import Weights
from cflow.weights.sources import Arrays
from interrupts import interrupt_at_places

STORY = "Tom had a red ball. Tom threw the red ball to his dog. The dog ran to the red ball. Tom"
SAMPLED = {"temperature": 0.6, "top_p": 0.9, "seed": 3}
DISK = {"storage": "disk"}


class Watch:
    """Records the rows of every step of the engine's own model, and is the engine's clock: a step
    takes `cost(rows)`, and one of a draft model takes `draft_cost`."""

    def __init__(self, engine, cost=lambda rows: 1.0, draft_cost=0.0):
        self.rows, self.draft_steps, self.now = [], 0, 0.0
        step = engine.executor.workers.step

        def watched(program):
            if program.plan.options is engine.options:
                self.rows.append(program.steps[0].tokens)
                self.now += cost(self.rows[-1])
            else:
                self.draft_steps += 1
                self.now += draft_cost
            return step(program)

        engine.executor.workers.step = watched
        engine._speculator.clock = lambda: self.now

    def rejected(self, tokens):
        """Of the latest call, whose first step was its prompt."""
        return sum(rows - 1 for rows in self.rows[1:]) - drafted(tokens)


class Oracle:
    """A drafter that knows the answer, and spoils a guess at random."""

    def __init__(self, answer, history, wrong, dice):
        self.answer, self.history, self.wrong, self.dice = answer, history, wrong, dice

    def guess(self, most):
        known = self.answer[len(self.history.ids) :] + [5] * most
        count = self.dice.randint(0, most) if self.wrong else most
        return [token ^ (self.dice.random() < self.wrong) for token in known[:count]]

    def observe(self, token):
        pass


@pytest.fixture
def oracle(monkeypatch):
    """After `oracle(ids)`, draft="lookup" guesses from those ids."""

    def install(answer, wrong=0.0):
        dice = random.Random(0)
        monkeypatch.setattr(
            Speculator, "drafter", lambda _, source, history: Oracle(answer, history, wrong, dice)
        )

    return install


def drafted(tokens):
    return sum(token.drafted for token in tokens)


def ids_of(tokens):
    return [token.id for token in tokens]


def started(engine, prompt=STORY):
    sequence = engine.sequence()
    sequence.append(prompt)
    return sequence


def plain_ids(engine, **how):
    sequence = started(engine)
    list(sequence.generate(stop_at_eos=False, **how))
    return sequence.ids


@pytest.mark.parametrize("how", [{}, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("draft", ["lookup", "model"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("arch1", {"threads": 1}),  # dense
        ("arch2_4_combined", {"threads": 2}),
        ("arch2_4_combined", {"threads": 2, "schedule": "decoupled"}),
        ("arch2_4_combined", {"threads": 2, "kv_cache": "int8"}),
        ("arch2_4_combined", DISK),
        ("arch2_4_combined", DISK | {"expert_cache_bytes": 300_000}),
        ("arch2_4_combined", DISK | {"expert_cache_bytes": 300_000, "lookahead": 1}),
        ("arch1", {"storage": "disk_blocking", "stream": "all"}),
    ],
)
def test_the_tokens_are_those_of_plain_decoding(name, options, draft, how):
    draft = cflow.load("standard") if draft == "model" else draft
    how = how | {"max_tokens": 48, "stop_at_eos": False}
    with cflow.Engine(cflow.load(name), **options) as engine:
        expected = list(engine.generate(STORY, **how))
        watch = Watch(engine)
        tokens = list(engine.generate(STORY, draft=draft, **how))
    assert tokens == expected
    assert drafted(expected) == 0 < drafted(tokens)
    assert watch.rejected(tokens) > 0
    assert len(watch.rows) == len(tokens) - drafted(tokens)  # an accepted guess saves a step


def test_random_guesses_change_nothing_across_chunks_and_beyond_the_window(shipped, oracle):
    window = next(node.window for node in shipped.spec.graph.nodes if hasattr(node, "window"))
    how = SAMPLED | {"max_tokens": window + 70}
    with cflow.Engine(shipped, threads=1) as engine:
        answer = plain_ids(engine, **how)
        expected = engine.logits([*answer, 9])[-1]
        oracle(answer, wrong=0.25)
        watch, sequence = Watch(engine), started(engine)
        tokens = list(sequence.generate(draft="lookup", stop_at_eos=False, **how))
        assert sequence.ids == answer
        assert set(watch.rows[1:]) == set(range(1, 9))
        assert min(drafted(tokens), watch.rejected(tokens)) > 50
        assert sequence.computed_tokens == sum(watch.rows)
        assert_array_equal(sequence.append([9]), expected)


def test_a_model_with_scans_decodes_plainly(shipped):
    with cflow.Engine(cflow.load("ssm_ternary_moe"), threads=1) as engine:
        expected = list(engine.generate(STORY, max_tokens=24))
        watch = Watch(engine)
        for draft in ("lookup", shipped):
            watch.rows.clear()
            assert list(engine.generate(STORY, max_tokens=24, draft=draft)) == expected
            assert watch.rows[1:] == [1] * 23


@pytest.mark.parametrize("count", range(11))
def test_no_guess_goes_past_max_tokens_or_the_context(shipped, oracle, count):
    with cflow.Engine(shipped, threads=1) as engine:
        answer, length = plain_ids(engine, max_tokens=20), len(started(engine).ids)
    oracle(answer)
    for context, max_tokens in ((64, count + 1), (length + count, 99)):
        with cflow.Engine(shipped, threads=1, context=context) as engine:
            sequence = started(engine)
            tokens = list(sequence.generate(max_tokens=max_tokens, draft="lookup"))
            assert sequence.ids == answer[: length + count + 1]
            assert sequence.computed_tokens == length + count
            assert drafted(tokens) == count - math.ceil(count / 8)  # a step gives 8 tokens
            assert not list(engine.generate([1], max_tokens=0, draft="lookup"))


def test_an_end_token_among_the_guesses_ends_the_text(oracle):
    model = cflow.load("arch2_4_combined")
    with cflow.Engine(model, threads=1) as engine:
        answer, length = plain_ids(engine, max_tokens=20), len(started(engine).ids)
        oracle(answer)
        for end in answer[length : length + 10]:
            model.card = dataclasses.replace(model.card, eos_ids=(end,))
            sequence = started(engine)
            list(sequence.generate(draft="lookup"))
            assert sequence.ids == answer[: answer.index(end, length)]
            assert not list(sequence.generate(draft="lookup"))


def test_a_caller_that_stops_early_or_loses_its_slot_sees_plain_decoding(shipped, oracle):
    with cflow.Engine(shipped, threads=1) as engine:
        answer, length = plain_ids(engine, max_tokens=24), len(started(engine).ids)
        logits = engine.logits(answer)
        oracle(answer)
        for taken in range(1, 11):
            sequence = started(engine)
            reply = sequence.generate(draft="lookup")
            seen = list(islice(reply, taken))
            assert sequence.ids == answer[:length] + ids_of(seen)
            if taken % 2:
                engine.logits([7] * 60)  # overwrites the guesses in the only slot
            seen += islice(reply, 3)
            assert sequence.ids == answer[: length + taken + 3]
            assert drafted(seen) > 1
            at = len(sequence.ids)
            assert_array_equal(sequence.append(answer[at : at + 1]), logits[at])
            with pytest.raises(cflow.CflowError, match="later call has changed"):
                next(reply)


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_ctrl_c_anywhere_leaves_a_sequence_that_goes_on_rightly(shipped, draft):
    draft = cflow.load("standard") if draft == "model" else draft
    with cflow.Engine(shipped, threads=2) as engine:
        answer, sequence = plain_ids(engine, max_tokens=16), started(engine)
        length = len(sequence.ids)
        Watch(engine)

        def finish():
            list(sequence.generate(max_tokens=len(answer) - len(sequence.ids), draft=draft))

        places = math.inf
        for _ in range(8):  # the first few times also make plans
            sequence.truncate(length)
            places = min(places, interrupt_at_places(finish, [])[1])
        raised = 0
        for place in random.Random(0).sample(range(places), 40):
            sequence.truncate(length)
            raised += interrupt_at_places(finish, [place])[0]
            finish()
            assert sequence.ids == answer
        assert raised > 20


def test_a_chat_is_the_same_and_its_draft_model_reads_each_turn_once():
    model, draft = cflow.load("arch2_4_combined"), cflow.load("standard")
    template = "{% for message in messages %}{{ message.content }} {% endfor %}Then"
    model.card = dataclasses.replace(model.card, chat_template=template)
    with cflow.Engine(model, threads=1, sequences=2) as engine:
        Watch(engine)
        plain, sequence, computed = engine.sequence(), engine.sequence(), []
        for said in (STORY * 6, "It fell."):
            tokens = list(sequence.chat(said, max_tokens=10, draft=draft))
            assert tokens == list(plain.chat(said, max_tokens=10))
            assert drafted(tokens)
            own = engine._speculator.prepare(draft).history_beside(sequence._history)
            computed.append(own.computed)
        assert sequence.messages == plain.messages
        assert computed[1] - computed[0] < 80 < computed[0]


def test_the_sampled_distribution_is_the_models(shipped):
    """The second and third tokens, which are the ones that are guessed, against a softmax in
    float64. A sampler that favoured its guesses would make their cells too full."""
    temperature, draws = 0.9, 1200
    prompt = shipped.tokenizer.encode(
        "One day, a little girl ran. One day, a big dog sat. One day,"
    ).ids
    with cflow.Engine(shipped, threads=1) as engine:

        def paths(ids, chance, depth):
            """The continuations that are likely enough to have a cell of their own."""
            if not depth:
                return {tuple(ids[len(prompt) :]): chance}
            weights = np.exp(engine.logits(ids)[-1].astype(np.float64) / temperature)
            chances = chance * weights / weights.sum()
            return {
                path: value
                for token in np.flatnonzero(chances * draws >= 8).tolist()
                for path, value in paths([*ids, token], chances[token], depth - 1).items()
            }

        expected = paths(prompt, 1.0, 3)
        watch, sequence = Watch(engine), started(engine, prompt)
        seen, accepted = Counter(), 0
        for seed in range(draws):
            sequence.truncate(len(prompt))
            how = {"temperature": temperature, "seed": seed, "stop_at_eos": False}
            tokens = list(islice(sequence.generate(max_tokens=4, draft="lookup", **how), 3))
            seen[tuple(ids_of(tokens))] += 1
            accepted += drafted(tokens)
    assert accepted > 100 and watch.rejected([]) - accepted > 100 and len(expected) > 8
    counts, chances = [seen[path] for path in expected], list(expected.values())
    observed = np.array([*counts, draws - sum(counts)])
    predicted = draws * np.array([*chances, 1 - sum(chances)])
    # The 99th percentile of chi-square, by Wilson and Hilferty's approximation.
    variance = 2 / (9 * len(expected))
    limit = len(expected) * (1 - variance + 2.326 * math.sqrt(variance)) ** 3
    assert ((observed - predicted) ** 2 / predicted).sum() < limit


def time_of(model, cost, draft, prompt, draft_cost=0.0):
    """On the fake clock, in plain steps for each token."""
    with cflow.Engine(model, threads=1) as engine:
        watch, sequence = Watch(engine, cost, draft_cost), started(engine, prompt)
        watch.now, how = 0.0, {"max_tokens": 301, "stop_at_eos": False}
        list(sequence.generate(draft=draft, **how))
        return watch.now / 300


def test_drafting_backs_off_where_rows_or_the_draft_model_are_dear(shipped):
    loop = [5, 6, 7] * 20
    assert time_of(shipped, lambda rows: 0.9 + 0.1 * rows, shipped, loop, 0.1) < 0.4
    assert time_of(shipped, lambda rows: 1.5 * rows - 0.5, shipped, loop, 0.1) < 1.25
    assert time_of(shipped, lambda rows: 0.9 + 0.1 * rows, shipped, loop, 2.0) < 1.05


def test_drafting_backs_off_from_a_draft_model_that_is_never_right(shipped):
    useless = cflow.random_model(shipped.spec)
    assert time_of(shipped, lambda rows: 0.9 + 0.1 * rows, useless, STORY, 0.3) < 1.05


def test_a_draft_model_starts_no_thread_and_only_the_latest_is_kept(shipped):
    with cflow.Engine(shipped, threads=2) as engine:
        Watch(engine)
        threads, memories = threading.active_count(), []
        for _ in range(3):
            draft = cflow.load("standard")
            assert drafted(engine.generate(STORY, max_tokens=8, draft=draft))
            assert threading.active_count() == threads
            program = engine._speculator.prepare(draft).slots._executor.decoder
            memories.append(weakref.ref(program))
        gc.collect()
        assert [memory() is None for memory in memories] == [True, True, False]
        reply = engine.generate(STORY, draft=draft)
    with pytest.raises(cflow.CflowError, match="is closed"):
        next(reply)


def test_a_draft_model_with_a_shorter_context_stops_guessing(shipped):
    short = cflow.random_model(shipped.spec.replace(max_context=32))
    with cflow.Engine(shipped, threads=1) as engine:
        how = {"max_tokens": 30, "stop_at_eos": False}
        expected = list(engine.generate(STORY, **how))
        Watch(engine)
        executor = engine._speculator.prepare(short).slots._executor
        positions, decode = [], executor.decode
        executor.decode = lambda token, at, slot: positions.append(at) or decode(token, at, slot)
        assert list(engine.generate(STORY, draft=short, **how)) == expected
        assert max(positions) == 31


def padded(rows, words):
    """Whatever their number, the first rows of these models hold the same weights."""
    spec = cflow.preset("arch3", size="tiny", layers=1)
    whole = cflow.random_model(spec, quant="f32").weights.source
    spec_with_rows = spec.replace(vocab_size=rows)
    values = {
        name: whole.floats(spec.graph.tensors[name])[: tensor.shape[0]]
        for name, tensor in spec_with_rows.graph.tensors.items()
    }
    tokenizer = words and Tokenizer(WordLevel({f"w{n}": n for n in range(words)}, "w0"))
    return Model(spec_with_rows, Weights(Arrays(values)), tokenizer)


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ((640, 100), (128, 100)),
        ((128, 100), (640, 100)),
        ((256, 256), (128, 100)),  # a GGUF's tokenizer has a token for each row of padding
        ((256, None), (128, None)),
    ],
)
def test_a_draft_model_may_have_more_or_fewer_rows_of_padding(target, draft):
    """These models choose rows of padding too, and the prompt holds one."""
    prompt, how = [1, target[0] - 1, 2], {"max_tokens": 40, "temperature": 0.3, "seed": 0}
    with cflow.Engine(padded(*target), threads=1) as engine:
        expected = list(engine.generate(prompt, **how))
        watch, read = Watch(engine), {target[0]: [], draft[0]: []}
        step = engine.executor.crew.step

        def recorded(program, groups, first_output):
            read[program.plan.ports[0].vocab_size] += [token for token, _, _ in groups[0]]
            step(program, groups, first_output)

        engine.executor.crew.step = recorded
        assert list(engine.generate(prompt, draft=padded(*draft), **how)) == expected
    assert watch.draft_steps
    assert all(max(ids) < rows for rows, ids in read.items())


def test_a_bad_draft_is_refused_at_the_call_and_changes_nothing(shipped):
    words = Tokenizer(WordLevel({f"w{n}": n for n in range(2048)}, "w0"))
    with cflow.Engine(shipped, threads=1) as engine:
        sequence = started(engine)
        reply = sequence.generate()
        for draft, message in [
            ("Lookup", "draft must be None, 'lookup', or a smaller Model"),
            (True, "draft must be"),
            (np.arange(3), "draft must be"),
            (engine, "draft must be"),
            (cflow.random_model(shipped.spec.replace(vocab_size=1024)), "vocabulary of 1,024"),
            (Model(shipped.spec, shipped.weights, words), "another tokenizer"),
            (cflow.load("ssm_ternary_moe"), "has a state that cannot"),
        ]:
            with pytest.raises(cflow.CflowError, match=message):
                engine.generate(STORY, draft=draft)
            with pytest.raises(cflow.CflowError, match=message):
                sequence.generate(draft=draft)
        assert next(reply)
