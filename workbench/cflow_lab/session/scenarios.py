"""Ready-made settings, each with a hint that is shown only for as long as it is true."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cflow.errors import check_choice
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.drafting import DRAFT_MODEL, LOOKUP, OFF
from cflow_lab.session.layers import largest
from cflow_lab.session.settings import Settings
from cflow_lab.session.wall import FIRST_GUESS_GB_PER_SECOND, SLOW_DISK, WALL

ORDINARY: dict[str, Any] = {"storage": "ram", "activations": "int8"}
TRY_ORDINARY, BACK_TO_SLOW_DISK = "Try ordinary: RAM, int8", "Back to the slow disk, f32"
CONDITIONS_HELP = (
    "RAM or disk is where the experts are kept. int8 and f32 are the formats of the activations: "
    "8-bit integers, or 32-bit floats"
)
ON_DISK: dict[str, Any] = {"storage": "disk", "expert_cache": 0.0, "lookahead": 0}
CACHED: dict[str, Any] = {"expert_cache": 0.5, "lookahead": 1}
_CONDITIONS = ("threads", "activations", "disk_gb_per_second", *ON_DISK)
BIAS = 0.2  # on Granite, it saves about two reads in five, at a KL of 0.05 to 0.07


@dataclass(frozen=True)
class Hint:
    """A line of advice, and the settings under which it is true."""

    text: str
    true_while: dict[str, Any]  # setting -> the value that it must have, or a test of its value

    def holds(self, now: Configuration) -> bool:
        return all(
            wanted(now.values[name]) if callable(wanted) else now.values[name] == wanted
            for name, wanted in self.true_while.items()
        )


@dataclass(frozen=True)
class Goal(Hint):
    """One of the numbered things to try. It is done as soon as `true_while` has held."""

    control: str  # the one that does it


@dataclass(frozen=True)
class Scenario:
    """Some opening settings, with their hints and the view that shows them best."""

    settings: dict[str, Any]
    hints: tuple[Hint, ...]
    view: str = "overview"
    steps: tuple[Goal, ...] = ()
    balances_disk: bool = False  # whether its disk is then slowed to match this CPU
    asks_first: bool = False  # its download is so large that even in Python the user decides

    def has_to_balance(self, settings: Settings) -> bool:
        """Whether the disk has yet to be matched to this CPU. That is not so if the user has given
        a model or a disk of their own."""
        guessed = settings.disk_gb_per_second == self.settings.get("disk_gb_per_second")
        return self.balances_disk and guessed and not settings.model

    def conditions_to_drop(self, settings: Settings) -> dict[str, Any]:
        """The usual values of the conditions that it has set for its own model, if that is still
        open. Another model should not inherit one thread or a slow disk."""
        if settings.model != self.settings.get("model", ""):
            return {}
        return {name: getattr(Settings(), name) for name in _CONDITIONS if name in self.settings}

    def hint(self, now: Configuration) -> str:
        return next((hint.text for hint in self.hints if hint.holds(now)), "")


def _above(limit: int) -> Callable[[Any], bool]:
    return lambda value: largest(value or 0) > limit


def _below(limit: int) -> Callable[[Any], bool]:
    """A test for a tile's side. Row-major has no tile, and counts as the smallest."""
    return lambda value: (value or 0) < limit


_COMBINED = {"preset": "arch2_4_combined", "quant": "q4_0", "storage": "ram"}
_SYNC = {"preset": "arch2_4_sync", "size": "paper", "quant": "q4_0", "expert_delay": 0, "top_k": 2}
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_HALF_CACHED = {"model": _GRANITE, "storage": "disk", "expert_cache": 0.5, "disk_gb_per_second": 2}
_WALL = {"preset": "standard", "size": WALL, "threads": 1}
# With every expert chosen, a step reads the same bytes however many guesses it checks.
_ROOFED = {"preset": "standard", "size": "tiny", "top_k": 8, "threads": 1}
_ROOFED |= {"storage": "disk", "disk_gb_per_second": 0.05}

FIRST_SCENARIO = "memory wall"  # what a bare `Workbench()` opens on
NO_SCENARIO = Scenario({}, ())  # for a model or settings of the user's own

SCENARIOS = {
    "memory wall": Scenario(
        _WALL | SLOW_DISK | {"disk_gb_per_second": FIRST_GUESS_GB_PER_SECOND},
        (
            Hint(
                "This language model runs on your CPU, and reads its experts from an emulated "
                "slow disk. Make it faster: follow the numbered steps.",
                {"size": WALL, "preset": "standard", "disk_gb_per_second": bool} | SLOW_DISK,
            ),
            Hint(
                "Ordinary conditions: every weight is in RAM, and the activations are 8-bit "
                "integers (int8). Move δd and δe again. Do they still buy anything?",
                {"size": WALL, "preset": "standard"} | ORDINARY,
            ),
        ),
        steps=(
            Goal("Move δd to 1. Is the path shorter?", {"dense_delay": _above(0)}, "dense_delay"),
            Goal("Move δe to 2. Does it wait less?", {"expert_delay": _above(1)}, "expert_delay"),
            Goal("Reset, and raise top-k. Slower?", {"top_k": _above(2)}, "top_k"),
            Goal("Reset, and shrink the tiles. Misses?", {"tile_rows": _below(128)}, "tile"),
            Goal("Press “Try ordinary”, and redo 2.", ORDINARY, "conditions"),
        ),
        balances_disk=True,
    ),
    "the paper's bytes": Scenario(
        {"size": "paper"},
        (
            Hint(
                "The paper's formula gives 4.5 MiB with these delays, and 9 MiB without them. "
                "Set δd and δe to 0. Does the speed in Overview halve?",
                _COMBINED | {"size": "paper", "dense_delay": 1, "expert_delay": 2, "top_k": 2},
            ),
        ),
        "traffic",
    ),
    "three readings": Scenario(
        {"preset": "arch2_4_sync", "size": "paper"},
        (
            Hint(
                "In the paper's first reading, a dense FFN reads the stream after the last layer's "
                "attention. Now set wiring to parallel, under More settings.",
                _SYNC | {"wiring": "delayed", "routing": "post_dense", "dense_delay": 1},
            ),
            Hint(
                "Second, a dense FFN reads its own layer's input, as attention does. For the "
                "third reading, set routing to layer_input and δd to 2.",
                _SYNC | {"wiring": "parallel", "routing": "post_dense", "dense_delay": 1},
            ),
            Hint(
                "Third, the experts read the layer's input too, and a dense FFN the input of the "
                "layer before. The critical path comes closest to the paper's 4.5 MiB.",
                _SYNC | {"wiring": "parallel", "routing": "layer_input", "dense_delay": 2},
            ),
            Hint(
                "The third reading needs both routing layer_input and δd = 2.",
                _SYNC | {"wiring": "parallel"},
            ),
        ),
    ),
    "the paper's misses": Scenario(
        {"size": "large", "activations": "f32"},
        (
            Hint(
                "As in the paper, this model's f32 activations are large. Compare tiles with "
                "row-major. Does the speed in Overview follow?",
                _COMBINED | {"size": "large", "activations": "f32"},
            ),
        ),
        "tiles_against_rows",
    ),
    "cache cliff": Scenario(
        {"quant": "f32", "threads": 1},
        (
            Hint(
                "This model fits in the caches. Note its GB/s above the live chart, "
                "then set size to paper, under More settings. Does it fall?",
                _COMBINED | {"quant": "f32", "size": "tiny"},
            ),
            Hint(
                "These weights come from RAM. How far the GB/s fell depends on the CPU: the "
                "Hardware tab shows its cliffs.",
                _COMBINED | {"quant": "f32", "size": "paper"},
            ),
        ),
    ),
    "top-k and quality": Scenario(
        {"top_k": 1},
        (
            Hint(
                "This model was trained with top-2. Move top-k, and watch the speed, the misses "
                "and the perplexity.",
                {"preset": "arch2_4_combined", "size": "tiny"},
            ),
        ),
    ),
    "past the roof": Scenario(
        _ROOFED,
        (
            Hint(
                "Each token reads all 8 experts from an emulated slow disk, so the dashed line is "
                "a roof. Only a draft, under More settings, can take the speed past it.",
                _ROOFED | {"draft": OFF},
            ),
            Hint(
                "A second model guesses ahead, from RAM. It is often right, because both learnt "
                "from the same simple stories. The roof now limits steps, and not tokens.",
                _ROOFED | {"draft": DRAFT_MODEL},
            ),
            Hint(
                "Lookup can only copy earlier text, and a new story seldom repeats itself. It "
                "pays when a model edits or quotes its prompt.",
                _ROOFED | {"draft": LOOKUP},
            ),
            Hint(
                "The ratio below is against the opening's top-k of 8. To see what drafting alone "
                "gains, compare the speeds with the draft off and on.",
                _ROOFED | {"top_k": _below(8)},
            ),
        ),
    ),
    "a real model": Scenario(
        {"model": _SMOLLM2, "prompt": "Why is the sky blue?", "chat": True},
        (
            Hint(
                "SmolLM2 was trained without delays. Set δd to 1 to see what a delay does to it.",
                {"model": _SMOLLM2, "dense_delay": 0},
            ),
        ),
    ),
    "a real mixture": Scenario(
        {"model": _GRANITE, "prompt": "In one sentence, why is the sky blue?", "chat": True}
        | {"quant": "q4_0"}  # as it is stored, it would not fit in Binder's 2 GB
        | ON_DISK
        | CACHED
        | {"disk_gb_per_second": 2.0},
        (
            Hint(
                "As if Granite were larger than RAM: half its experts are cached, and the rest "
                "come from a disk of 2 GB/s. Which step buys the most speed for its perplexity?",
                _HALF_CACHED | {"cache_bias": 0},
            ),
            Hint(
                "With a cache bias, each router prefers the experts that it has used of late, so "
                "fewer are read. The bias is under More settings, and its KL in the Quality tab.",
                _HALF_CACHED | {"cache_bias": bool},
            ),
            Hint(
                "Every expert is now in RAM. A cache bias or a delay has no reads to save, and "
                "still costs quality.",
                {"model": _GRANITE, "storage": "ram"},
            ),
        ),
        steps=(
            Goal("Add a cache bias. More hits?", {"cache_bias": bool}, "conditions"),
            Goal("Reset, and try top-6. As good?", {"top_k": _below(8)}, "top_k"),
            Goal("Reset, and set δe to 1. Fluent?", {"expert_delay": _above(0)}, "expert_delay"),
        ),
        asks_first=True,
    ),
}


def scenario_named(name: str | None) -> Scenario:
    if name is None:
        return NO_SCENARIO
    check_choice("scenario", name, SCENARIOS)
    return SCENARIOS[name]
