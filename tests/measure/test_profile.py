"""`cflow.profile`, against plain LRU caches that watch the same function run as Python."""

import _thread
import math
import signal
import threading
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest
from numba import njit, objmode, prange
from numba.extending import register_jitable

import cflow
from own_kernels import KERNELS, by_columns, by_rows, page_aligned

XEON = cflow.machine("xeon-e5-2650")
SMALL = XEON.replace(l1_bytes=2048, l1_ways=2, l2_bytes=6144, l2_ways=4, l3_bytes=32768, l3_ways=8)


class PlainCache:
    """A set-associative LRU cache, beside a fully associative one and the lines ever seen."""

    def __init__(self, cache, below):
        self.cache, self.below, self.misses = cache, below, Counter()
        self.sets, self.whole, self.seen = defaultdict(OrderedDict), OrderedDict(), set()

    @staticmethod
    def touch(lines, line, room):
        was_there = lines.pop(line, False)
        lines[line] = True
        if len(lines) > room:
            lines.popitem(last=False)
        return was_there

    def access(self, name, address, is_write):
        size, lines = self.cache.line_bytes, self.cache.size_bytes // self.cache.line_bytes
        line = address // size
        hit = self.touch(self.sets[line % (lines // self.cache.ways)], line, self.cache.ways)
        would_hit = self.touch(self.whole, line, lines)
        if not hit:
            cause = "conflict" if would_hit else "capacity" if line in self.seen else "compulsory"
            self.misses.update({name: not is_write, cause: not is_write})
            for start in range(0, size, self.below.cache.line_bytes) if self.below else ():
                self.below.access(name, line * size + start, is_write)
        self.seen.add(line)


class Watched:
    """An array that tells a cache of each element that Python reads or writes."""

    def __init__(self, array, name, shift, cache):
        self.array, self.name, self.shift, self.cache = array, name, shift, cache
        self.shape = array.shape

    def __len__(self):
        return len(self.array)

    def _tell(self, index, is_write):
        index = np.atleast_1d(index) % self.shape
        address = self.array.ctypes.data + int(index @ self.array.strides)
        self.cache.access(self.name, address + self.shift, is_write)

    def __getitem__(self, index):
        if np.ndim(value := self.array[index]):
            return Watched(value, self.name, self.shift, self.cache)
        self._tell(index, False)
        return value

    def __setitem__(self, index, value):
        self._tell(index, True)


def plain_misses(function, machine, **arrays):
    levels = []
    for cache in reversed(machine.caches):
        levels.insert(0, PlainCache(cache, levels[0] if levels else None))
    watched, start = [], 4096
    for name, array in arrays.items():
        watched.append(Watched(array, name, start - array.ctypes.data, levels[0]))
        start += math.ceil(array.nbytes / 4096) * 4096
    function.py_func(*watched)
    return [level.misses for level in levels]


def operands(rows, columns, dtype=np.float32):
    return (
        page_aligned((rows, columns), dtype),
        page_aligned(columns, dtype, 1),
        np.zeros(rows, dtype),
    )


def assert_counts_match(kernel, machine, w, x, y):
    run = cflow.profile(kernel, w, x, y, machine=machine)
    for level, expected in enumerate(plain_misses(kernel, machine, w=w, x=x, y=y), 1):
        found = run.by_array[f"l{level}"].to_dict() | run.by_cause[f"l{level}"].to_dict()
        assert Counter(found) == expected
        assert getattr(run, f"l{level}") == expected["w"] + expected["x"] + expected["y"]
    return run


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
def test_misses_by_array_and_cause_are_those_of_a_plain_lru(kernel):
    w, x, y = operands(20, 640)  # more accesses than one buffer holds
    run = assert_counts_match(kernel, SMALL, w, x, y)
    assert run.by_array.loc["w", "reads"] == w.size and run.seconds > 0
    np.testing.assert_array_equal(y, w @ x)  # as after one call, though each call adds to y


@pytest.mark.parametrize("seed", range(6))
def test_random_caches_and_shapes(seed):
    rng = np.random.default_rng(seed)
    changes = {f"l{n}_line_bytes": int(rng.choice([32, 64, 128])) for n in (1, 2, 3)}
    machine = SMALL.replace(l1_ways=int(rng.choice([1, 2, 16])), **changes)
    shape = 4 * int(rng.integers(1, 12)), int(rng.choice([64, 100, 256]))
    assert_counts_match(KERNELS[seed], machine, *operands(*shape))


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int64, np.float64, np.complex64])
def test_the_usual_dtypes(dtype):
    assert_counts_match(by_columns, SMALL, *operands(12, 200, dtype))


def test_a_power_of_two_row_gives_conflict_misses_that_padding_removes():
    x, y = np.ones(1024, np.float32), np.zeros(256, np.float32)
    plain = cflow.profile(by_columns, np.ones((256, 1024), np.float32), x, y, machine=XEON)
    padded = cflow.profile(
        by_columns, np.ones((256, 1040), np.float32)[:, :1024], x, y, machine=XEON
    )
    assert plain.by_cause.l1["conflict"] > 0.9 * 256 * 1024
    assert padded.by_cause.l1["conflict"] == 0
    assert padded.l1 == padded.by_cause.l1["compulsory"] == (256 * 1024 + 1024 + 256) // 16


@njit("float32(float32[:], float32[:])")
def dot(a, b):
    total = np.float32(0)
    for u, v in zip(a, b):  # noqa: B905 - Numba's zip has no `strict`
        total += u * v
    return total


@njit(inline="always")
def put(y, i, value):
    y[i] = value


def with_helpers(w, x):
    y = np.zeros(len(w), np.float32)
    for i, row in enumerate(w):
        put(y, i, dot(row[:], x))
    return y


def with_slices(w, x):
    y, part = np.empty(w.shape[0], np.float32), np.empty(2, np.float32)
    for i in range(0, len(y), 2):
        part[:] = 0
        for j in range(x.size):
            for k in range(2):
                part[k] += w.T[j, i + k] * x[j]
        y[i : i + 2] = part
    return y


def in_parallel(w, x, scale=1.0):
    y, flat = np.zeros_like(x)[: len(w)], w.reshape(-1)
    for i in prange(len(w)):
        for j in range(len(x)):
            y[i] += math.sqrt(np.abs(scale)) * flat[i * len(x) + j] * x[j]
    return y


@pytest.mark.parametrize(
    ("kernel", "made"),
    [
        (njit(with_helpers), {"y": [0, 12]}),
        (njit(with_slices), {"y": [0, 6], "part": [6 * 50 + 6, 6 * 50 + 6]}),
        (njit(parallel=True, fastmath=True)(in_parallel), {}),
    ],
)
def test_views_helpers_and_new_arrays_are_followed(kernel, made):
    w, x, _ = operands(6, 50)
    run = cflow.profile(kernel, w, x, machine=XEON)
    np.testing.assert_array_equal(run.result, w @ x)
    assert run.by_array.loc["w", ["reads", "l1"]].tolist() == [300, 19]
    assert run.by_array.loc["x", "reads"] == 300
    assert {name: run.by_array.loc[name, ["reads", "writes"]].tolist() for name in made} == made


def test_a_broadcast_reads_its_source_for_each_row():
    @njit
    def at_once(w, x):
        w[:] = x

    @njit
    def by_elements(w, x):
        for i, j in np.ndindex(w.shape):
            w[i, j] = x[j]

    first, second = (
        cflow.profile(f, *operands(8, 1024)[:2], machine=SMALL) for f in (at_once, by_elements)
    )
    assert first.by_array.equals(second.by_array)
    assert first.by_array.loc["x", ["reads", "l1"]].tolist() == [8 * 1024, 8 * 64]


def test_a_row_can_be_unpacked_and_an_array_left_out():
    @njit
    def volume(points, bias=None):
        a, b, c = points[1]
        return a * b * c + (bias[0] if bias is not None else 0)

    points = np.arange(6.0).reshape(2, 3)
    runs = cflow.profile(volume, points), cflow.profile(volume, points, np.ones(1))
    assert [(run.result, run.accesses) for run in runs] == [(60, 3), (61, 4)]


def test_the_start_of_the_trace_is_kept():
    first = cflow.profile(by_rows, *operands(200, 200), machine=XEON).first_accesses
    assert len(first) == 20_000
    assert first[:3].to_numpy().tolist() == [
        ["w", 0, False, "compulsory"],
        ["x", 0, False, "compulsory"],
        ["w", 4, False, "hit"],
    ]
    assert first.iloc[401].tolist() == ["y", 0, True, "hit"]


def test_arrays_that_overlap_are_one_piece_of_memory():
    w = np.ones((4, 16), np.float32)
    run = cflow.profile(by_rows, w, w[0], np.zeros(4, np.float32), machine=XEON)
    assert run.by_array.l1.to_dict() == {"w and x": 4, "y": 1}


TABLE = np.arange(10.0)


@register_jitable
def hidden(i):
    return TABLE[i]


@njit
def recursive(x, n):
    return x[0] if n == 0 else recursive(x, n - 1)


@njit
def each_of(x):
    for j in range(len(x)):
        yield x[j]


@njit
def in_python(x):
    with objmode(first="float64"):
        first = float(TABLE[0])
    return first + x[0]


@njit
def whole_sum(x):
    return x.sum()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda w, x: np.sum(w), "the call of sum"),
        (lambda w, x: (w[0] * x)[0], "an operation on a whole array"),
        (lambda w, x: whole_sum(x), r"whole_sum, line \d+: \.sum cannot be traced"),
        (lambda w, x: x.copy()[0], r"\.copy"),
        (lambda w, x: max(x), "the call of max"),
        (lambda w, x: x[np.zeros(2, np.int64)][0], "neither a whole number nor a slice"),
        (lambda w, x: np.arange(9)[3], "the call of arange"),
        (lambda w, x: TABLE[len(x)], "the global TABLE"),
        (lambda w, x: hidden(len(x)), "hidden, which is not an @njit function"),
        (lambda w, x: [x[0], 2.0][len(w) % 2], "a list"),
        (lambda w, x: recursive(x, 3), "recursion"),
        (lambda w, x: next(each_of(x)), "a generator"),
        (lambda w, x: in_python(x), "objmode"),
        (lambda w, x: ("AC" * len(x))[3] == "C", "cannot be traced"),
        (lambda w, x: np.dot(x.astype(np.int8), x), "Use plain loops.* No implementation"),
        (lambda w, x: 1.0 in x, "cannot be traced"),
        (lambda w, x: x.flat[0], r"\.flat"),
        (lambda w, x: w.no_such_thing, "Numba cannot compile"),
    ],
)
def test_what_cannot_be_traced_is_refused(function, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.profile(njit(function), *operands(4, 8)[:2])


@njit
def reads_at(row, j):
    return row[j]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (
            lambda w, x, y: w[0, 8],
            "index 8 is out of range for the array w, whose length there is 8",
        ),
        (lambda w, x, y: w[4][0], "index 4 is out of range for the array w"),
        (lambda w, x, y: x[-9], "index -9 is out of range for the array x"),
        (lambda w, x, y: x[np.uint64(len(x)) - np.uint64(9)], "the array x"),
        (lambda w, x, y: reads_at(w[1, :4], 10**12), r"reads_at, line \d+: .* the array w"),
        (lambda w, x, y: put(y, 0, 5) or put(y, 4, 5), "the array y"),
    ],
)
def test_an_index_out_of_range_names_the_array_and_changes_nothing(function, cause):
    w, x, y = operands(4, 8)
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.profile(njit(function), w, x, y)
    assert not y.any()


@pytest.mark.parametrize("touches", [True, False])
def test_an_endless_loop_can_be_interrupted(request, touches):
    # A process that a shell starts in the background ignores Ctrl-C.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    @njit
    def endless(y):
        y[0], n = 1, 0
        while n >= 0:
            n = int(y[1]) if touches else 0

    def interrupt_once_it_runs():
        while not y[0]:
            pass
        _thread.interrupt_main()

    y = np.zeros(2)
    threading.Thread(target=interrupt_once_it_runs, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        cflow.profile(endless, y)
    assert not y.any()
    assert cflow.profile(by_rows, *operands(4, 16), machine=XEON).l1 == 6


STRIDE = 1


@njit(inline="always")
def every_so_many(x):
    for j in range(0, len(x), STRIDE):
        x[j] += 1


@pytest.mark.parametrize("options", [{}, {"parallel": True}])
def test_the_counts_and_the_result_both_follow_a_global_that_has_changed(monkeypatch, options):
    @njit(**options)
    def each_row(w):
        for i in prange(len(w)):
            every_so_many(w[i])
            w[i, STRIDE] += 1

    each_row(np.zeros((1, 8)))
    for stride, count in ((4, 3), (2, 5)):
        monkeypatch.setitem(globals(), "STRIDE", stride)
        w = np.zeros((1, 8))
        assert cflow.profile(each_row, w).by_array.writes["w"] == w.sum() == count


def test_an_array_that_only_some_calls_write_ends_as_after_one():
    @njit
    def sometimes(flag):
        if np.random.random() < 0.3:
            flag[0] += 1

    for _ in range(20):
        cflow.profile(sometimes, flag := np.zeros(1))
        assert flag[0] <= 1


def test_the_functions_own_error_comes_through():
    @njit
    def fails(y):
        y[0] = 1
        raise ValueError("mine")

    y = np.zeros(1)
    with pytest.raises(ValueError, match="mine"):
        cflow.profile(fails, y)
    assert not y.any()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((by_rows.py_func, *operands(4, 8)), "Put @numba.njit above its def"),
        ((by_rows, *operands(4, 8)[:2]), "missing a required argument: 'y'"),
        ((by_rows, [[1.0]], *operands(4, 8)[1:]), "w must be a NumPy array or a number"),
        ((by_rows, *operands(4, 8, np.float16)), "w holds float16"),
        ((njit(lambda s: s[0] == "G"), "ACGT"), "s must be a NumPy array or a number"),
        ((dot, np.ones(3), np.ones(3)), "has no signature"),
    ],
)
def test_wrong_arguments_are_refused(arguments, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        cflow.profile(*arguments)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"l1_ways": 0}, "ways must be"),
        ({"line_bytes": 48}, "line_bytes"),
        ({"l4_ways": 2}, "l3_ways"),
    ],
)
def test_wrong_ways_and_lines_are_refused(changes, cause):
    with pytest.raises(cflow.CflowError, match=cause):
        XEON.replace(**changes)


@pytest.mark.slow
def test_a_function_from_numbas_own_cache(run_python, tmp_path):
    source = "import numba\n@numba.njit(cache=True)\ndef first(x): return x[0]\n"
    (tmp_path / "mine.py").write_text(source)
    program = "import cflow, mine, numpy; print(cflow.profile(mine.first, numpy.ones(3)).accesses)"
    assert [run_python(program), run_python(program)] == ["1\n"] * 2
