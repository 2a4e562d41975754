"""Which tokens are guessed, and how many. No model runs here, and the times are made up."""

import itertools
import math
import random
from functools import partial

import pytest

from cflow.runtime.draft.policy import MAX_GUESSES, StepCosts, best_count
from cflow.runtime.draft.prompt_lookup import Lookup
from interrupts import interrupt_at_places

COSTS = [1.0, 1.1, 1.2, 1.35, 1.6, 1.8, 2.0, 2.3]


def free_steps():
    step_costs = StepCosts()
    step_costs.costs = [1.0] * (MAX_GUESSES + 1)
    return step_costs


def cost_per_token(text, true_costs, seed=0, slow_steps=0):
    """Decode `text` with lookup, on a machine that drifts to half its speed and often stalls."""
    dice, step_costs = random.Random(seed), StepCosts()
    lookup, position, spent = Lookup(text[:1], step_costs), 1, []
    while position < len(text):
        guesses = lookup.guess(min(step_costs.most_guesses, len(text) - position - 1))
        spent.append(true_costs[len(guesses)])
        noise = dice.uniform(0.95, 1.05) * (5 if dice.random() < 0.05 else 1)
        if guesses and len(spent) < slow_steps:
            noise *= 20
        step_costs.observe(len(guesses), spent[-1] * noise * (1 + position / len(text)))
        for guess in [*guesses, None]:
            lookup.observe(text[position])
            position += 1
            if guess != text[position - 1]:
                break
    return sum(spent) / (len(text) - 1)


def test_the_best_count_is_that_of_enumerating_every_outcome():
    dice = random.Random(0)
    for _ in range(100):
        chances = [dice.random() ** 0.3 for _ in range(5)]

        def speed(count, chances=chances):
            tokens = 0.0
            for rights in itertools.product([True, False], repeat=count):
                chance = math.prod(p if r else 1 - p for p, r in zip(chances, rights, strict=False))
                tokens += chance * (1 + [*rights, False].index(False))
            return tokens / COSTS[count]

        assert best_count(chances, COSTS) == max(range(6), key=speed)


@pytest.mark.parametrize("seed", range(5))
def test_a_guess_follows_a_longest_match_as_a_search_finds_it(seed):
    dice, lookup, ids = random.Random(seed), Lookup([], free_steps()), []
    for _ in range(150):
        ids.append(dice.randrange(6))
        lookup.observe(ids[-1])
        for length in (3, 2, 1):
            ends = range(length, len(ids))
            if following := {ids[end] for end in ends if ids[end - length : end] == ids[-length:]}:
                break
        guesses = lookup.guess(1)
        assert len(guesses) == bool(following) and set(guesses) <= following


def test_a_copy_goes_on_past_the_end_of_the_text():
    assert Lookup([9, 1, 2, 3, 1], free_steps()).guess(7) == [2, 3, 1, 2, 3, 1, 2]


def test_a_long_match_is_kept_when_a_later_short_one_turns_up():
    ids = [1, 2, 3, 4, 5, 6, 0, 3, 4, 5, 7, 0, 1, 2, 3, 4, 5]
    assert Lookup(ids, free_steps()).guess(1) == [6]


@pytest.mark.parametrize("seed", range(3))
def test_lookup_gains_on_a_copy_and_backs_off_on_noise_or_dear_rows(seed):
    dice = random.Random(seed)
    noise, copies = dice.choices(range(12), k=3000), dice.sample(range(999), 50) * 60
    assert cost_per_token(copies, COSTS, seed) < 0.33
    assert cost_per_token(noise, COSTS, seed) < 1 / 0.97
    assert cost_per_token(copies, [1 + 1.5 * count for count in range(8)], seed) < 1.06


def test_sizes_that_were_timed_in_a_slow_spell_are_tried_again():
    assert cost_per_token(list(range(20)) * 500, COSTS, slow_steps=300) < 0.45


def test_a_first_step_that_compiles_is_not_held_against_its_size():
    step_costs = StepCosts()
    for guesses, seconds in [(0, 1), (3, 900), (0, 1), (3, 1.5), (0, 1), (3, 1.5)]:
        step_costs.observe(guesses, seconds)
    assert step_costs.costs[3] == 1.5


def test_ctrl_c_anywhere_leaves_a_cost_for_every_size():
    for place in range(60):
        step_costs = StepCosts()
        step_costs.observe(1, 1.2)
        step_costs.observe(0, 1.0)
        raised, _ = interrupt_at_places(partial(step_costs.observe, 1, 1.2), [place])
        assert len(step_costs.costs) == MAX_GUESSES + 1
    assert not raised  # so every place was tried
