"""The exercises that ask for a function: the notebook's own stub and solution, a second solution
that works in another way, and the likely mistakes, each made by editing the notebook's solution."""

import inspect
import re
from collections import OrderedDict
from functools import cache
from itertools import pairwise
from pathlib import Path

import nbformat
import numba
import numpy as np
import pytest

import cflow
import cflow_lab
from cflow.kernels.panels import tile_kernel
from cflow.quants import q4_0

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
STUBS, SOLUTIONS = {}, {}
for path in sorted(NOTEBOOKS.glob("*.ipynb")):
    for cell, following in pairwise(nbformat.read(path, as_version=4).cells):
        if found := re.fullmatch(
            r'(.*    \.\.\.\n)\s*cflow_lab\.check\("(.+?)".*', cell.source, re.S
        ):
            STUBS[found[2]] = found[1]
            SOLUTIONS[found[2]] = re.search(r"```python\n(.*?)\n```", following.source, re.S)[1]


def defined_by(source):
    names = {"np": np, "numba": numba}
    exec(source, names)
    return names[re.search(r"def (\w+)", source)[1]]


def hint_for(exercise, answer):
    with pytest.raises(cflow.CflowError, match=r"^That is not it\. ") as failure:
        cflow_lab.check(exercise, answer)
    return str(failure.value)


def forward_in_place(ids, embedding, layers, head):
    x = np.array([embedding[token] for token in ids], np.float64)
    for block in (block for layer in layers for block in layer):
        x += block(x)
    return list(head(x[-1]))


def lru_by_ordered_dict(lines, capacity):
    held, hits = OrderedDict(), 0
    for line in lines:
        hits += line in held
        held[line] = None
        held.move_to_end(line)
        if len(held) > capacity:
            held.popitem(last=False)
    return len(lines) - hits


def quantise_as_the_engine_does(row):
    scales, packed = q4_0.encode(row[None])
    return scales, q4_0.decode(packed).astype(int) - 8


@numba.njit
def product_by_row_views(w, x, y):
    for r in range(len(y)):
        for c, weight in enumerate(w[r]):
            y[r] += weight * x[c]


@numba.njit
def product_in_rectangles(w, x, y):
    for top in range(0, len(y), 32):
        for left in range(0, len(x), 256):
            for r in range(top, min(top + 32, len(y))):
                for c in range(left, min(left + 256, len(x))):
                    y[r] += w[r, c] * x[c]


def route_by_sorting(scores, k):
    chosen = sorted(sorted(range(len(scores)), key=lambda e: (-scores[e], e))[:k])
    return {e: 1 / sum(np.exp(scores[other] - scores[e]) for other in chosen) for e in chosen}


def policy_by_fading_counts(use):
    now = use.time / 20
    use.notes["weight"] = np.logaddexp2(use.notes.get("weight", -np.inf), now)
    return use.notes["weight"]


def path_by_recursion(costs, inputs):
    @cache
    def from_block(name):
        readers = [other for other in inputs if name in inputs[other]]
        return costs[name] + max(map(from_block, readers), default=0)

    return max(map(from_block, costs))


def wiring_with_lists(net):
    results, h = [net.embedding()], []
    for l in net.layers():
        results.append(net.attention(sum(results)))
        h.append(sum(results))
        results.append(net.dense(h[l - 1] if l else results[0]))
    return net.head(sum(results))


SECOND_SOLUTIONS = {
    "forward pass": forward_in_place,
    "lru cache": lru_by_ordered_dict,
    "quantiser": quantise_as_the_engine_does,
    "plain product": product_by_row_views,
    "tiled product": product_in_rectangles,
    "router": route_by_sorting,
    "eviction policy": policy_by_fading_counts,
    "critical path": path_by_recursion,
    "wiring": wiring_with_lists,
}

# For each exercise: a pattern in its solution, what a student writes there, and words of the hint.
MISTAKES = {
    "forward pass": [
        (r"stream \+ ", "", "does not replace"),
        (
            r"(?s)\+ attention.*experts\(stream\)",
            "+ attention(stream) + dense(stream) + experts(stream)",
            "after the block before",
        ),
        (r"\[ids\]", "[ids[-1:]]", "earlier ones"),
        (r"\[-1\]", "[0]", "first token's"),
        (r"\[-1\]", "", "shape (7, 2048)"),
        ("    return", "        return", "inside the loop"),
        (r" \+ experts\(stream\)", "", "experts are missing"),
        (r"head\(stream\)", "stream", "output head"),
        (r"return (.*)", r"return np.exp(\1) / np.exp(\1).sum()", "softmax"),
        ("attention, dense, experts", "dense, attention, experts", "in turn"),
        ("return ", "", "Add a `return`"),
        (r"embedding\[ids\]", "embedding(ids)", "TypeError"),
    ],
    "lru cache": [
        (r"cache.remove\(line\)", "continue", "FIFO"),
        (r"pop\(0\)", "pop(-2)", "most recently used"),
        (r"pop\(0\)", "pop()", "just come in"),
        ("> capacity", ">= capacity", "too few"),
        ("> capacity", "> capacity + 1", "too many"),
        (r"cache.pop\(0\)", "pass", "never evicts"),
        (r"cache.append\(line\)", "pass", "Every read missed"),
        ("return misses", "return len(lines) - misses", "the hits"),
        ("return misses", "return cache", "one number"),
        ("return misses", "return misses + 1", "and a capacity of 2, your function returned"),
        ("return misses", "lines.clear(); return misses", "changed its input `lines`"),
        ("return ", "", "Add a `return`"),
    ],
    "quantiser": [
        (r"group\[.*\] / -8", "np.abs(group).max() / 8", "wrong sign"),
        (r"group\[.*\] / -8", "group.max() / -8", "wrong size"),
        ("/ -8", "/ 7", "wrong size"),
        (r"\(scale or 1\)", "scale", "group of zeros"),
        (r"\(scale or 1\)", "(scales[0] or 1)", "own group's scale"),
        ("np.rint", "np.trunc", "nearest whole number"),
        ("np.rint", "np.floor", "nearest whole number"),
        ("np.rint", "", "must be whole"),
        (r"\.clip\(-8, 7\)", "", "only -8 to 7"),
        (r"clip\(-8, 7\)", "clip(-7, 7)", "use them all"),
        (r"\(-1, 32\)", "(1, -1)", "a scale for each group"),
        (r"np.array\(scales\), ", "", "two things"),
        (r"scales.append\(scale\)", "scales.append(scale); group *= 2", "changed its input `row`"),
    ],
    "plain product": [
        (r"range\(columns\)", "range(columns + 1)", "out of range for the array"),
        (r"total \+=", "total =", "`=` forgets"),
        (r"range\(rows\)", "range(1, rows)", "row 0 was left out"),
        (r"x\[column\]", "x[row]", "w[row, column] * x[column]"),
        (r"y\[row\] = total", "pass", "still all zeros"),
        (r"y\[row\] = total", "return total", "into `y`"),
        (r"y\[row\] = total", "y[row] = total; x[0] = 0", "changed its input `x`"),
        ("@numba.njit", "", "Put @numba.njit"),
        (
            r"(?s)for row.*",
            "for c in range(columns):\n        for r in range(rows): y[r] += w[r, c] * x[c]",
            "Walk along a row",
        ),
    ],
    "tiled product": [
        ("2048", "8192", "are on `x`"),
        ("2048", "16", "are on the weights"),
        (r"min\(start \+ 2048, columns\)", "start + 2048", "out of range for the array"),
        (r"0, columns, 2048", "0, columns - 2047, 2048", "from 8,192 on were left out"),
        (r"y\[row\] \+=", "y[row] =", "from 8,192 on were counted"),
    ],
    "router": [
        ("-scores, ", "scores, ", "lowest scores"),
        ("-scores, ", "-abs(scores), ", "negative score"),
        (r'-scores, kind="stable"\)', 'scores, kind="stable")[::-1]', "lower number wins"),
        (r" - scores.max\(\)", "", "overflows"),
        (r"powers.sum\(\)", "np.exp(scores - scores.max()).sum()", "chosen experts only"),
        (r"np.exp\(.*\)", "scores[chosen]", "softmax"),
        (r"zip\(chosen", "zip(chosen[::-1]", "wrong experts"),
        (":k", ":2", "2 experts and not 3"),
        ("return .*", "return chosen", "Return a dict"),
        ("    chosen =", "    scores.sort(); chosen =", "changed its input `scores`"),
    ],
    "eviction policy": [
        ("return .*", "return times[-1]", "Yours is LRU"),
        ("if .*", "if True:", "Yours is LRU"),
        ("return ", "return -", "lowest score is evicted"),
        ("return .*", "return use.expert", "chosen often"),
        (r"(?s)del times.*", "return len(times)", "Old favourites"),
        ("return .*", "return times", "must return one number"),
        ("return ", "", "returned None"),
        ("if .*", "if False:", "KeyError"),
    ],
    "critical path": [
        (r"max\(totals.values\(\)\)", "sum(costs.values())", "all the blocks"),
        (r"max\(totals.values\(\)\)", "totals[name]", "any block"),
        (r"max(\(\(.*\)), default=0", r"sum\1", "not their sum"),
        ("before = max", "before = min", "slowest"),
        (r"\+ cost", "+ 1", "Add up their costs"),
        (r"totals\[earlier\]", "costs[earlier]", "one step back"),
        (", default=0", "", "ValueError"),
        ("totals = {}", "totals = costs", "changed its input `costs`"),
    ],
    "wiring": [
        (r"dense\(older\)", "dense(h)", "Layer 0 has no layer before"),
        (r"dense\(older\)", "dense(x[l])", "dense.1 has too much of dense.0"),
        ("older = h", "older = x[l]", "dense.1 lacks attention.0"),
        (r"h \+ net.dense", "older + net.dense", "never gets dense.0"),
        (r"x\[l\] \+ ", "", "lacks embedding"),
        (r"head\(x\[-1\]\)", "head(h)", "never gets dense.5"),
        (r"head\(x\[-1\]\)", "head(x[6])", "layers=1"),
        (r"dense\(older\)", "dense(older) / 2", "Leave out"),
        ("return ", "", "return net.head"),
    ],
}


def test_every_coding_exercise_is_tested():
    assert STUBS.keys() == SECOND_SOLUTIONS.keys() == MISTAKES.keys()


@pytest.mark.parametrize("exercise", STUBS)
def test_an_untouched_stub_is_not_answered_yet(exercise, capsys):
    cflow_lab.check(exercise, defined_by(STUBS[exercise]))
    assert capsys.readouterr().out.startswith("Not answered yet.")


@pytest.mark.parametrize("exercise", STUBS)
def test_two_different_solutions_are_right(exercise, capsys):
    for function in (defined_by(SOLUTIONS[exercise]), SECOND_SOLUTIONS[exercise]):
        cflow_lab.check(exercise, function)
        assert capsys.readouterr().out.endswith("Right.\n")


@pytest.mark.parametrize(
    ("exercise", "pattern", "written", "words"),
    [(exercise, *mistake) for exercise, mistakes in MISTAKES.items() for mistake in mistakes],
)
def test_a_likely_mistake_gets_its_own_hint(exercise, pattern, written, words):
    assert words in hint_for(exercise, defined_by(re.sub(pattern, written, SOLUTIONS[exercise])))


@pytest.mark.parametrize("exercise", STUBS)
def test_a_result_in_place_of_the_function_is_refused(exercise):
    assert "without brackets" in hint_for(exercise, 42)


def test_an_exception_is_shown_with_the_students_own_line():
    def careless(lines, capacity):
        return lines[capacity * 100]

    assert "at `return lines[capacity * 100]`. IndexError" in hint_for("lru cache", careless)


def test_a_constant_is_an_answer_and_not_a_stub():
    assert "returned 0 and not" in hint_for("lru cache", lambda lines, capacity: 0)


def test_lesson_3_names_only_what_is_in_the_engines_loop():
    cells = nbformat.read(NOTEBOOKS / "03_q4_and_tiles.ipynb", as_version=4).cells
    (guide,) = (b.source for a, b in pairwise(cells) if "getsource(tile_kernel)" in a.source)
    names = re.findall(r"`(\w+)`", guide)
    assert names and set(names) <= set(re.findall(r"\w+", inspect.getsource(tile_kernel)))
