"""The cost model's map of where the delays pay."""

from collections.abc import Sequence

from cflow.analysis.cost import Prediction
from cflow_lab.drawing.answer import Answer, Row
from cflow_lab.drawing.bars import Cell, heat_map

_SAME = 1.02  # a smaller gain is called none
_BRIGHTEST = 1.5  # the colours run at least up to this gain, so that a small gain looks small
_SYMBOLS = {"dense_delay": "δd", "expert_delay": "δe"}


def what_if_answer(
    gains: Sequence[Sequence[float]],
    plain: Prediction,
    threads: int,
    *,
    disk: str,
    has_dense: bool,
    has_experts: bool,
) -> Answer:
    """gains[δe][δd] is the predicted speed over `plain`, the speed without delays. `disk` is ""
    for RAM, or words such as "a disk of 0.5 GB/s"."""

    def row(dense: int, expert: int, gain: float) -> Row:
        return {
            **({"dense_delay": dense} if has_dense else {}),
            **({"expert_delay": expert} if has_experts else {}),
            "gain": gain,
            "tokens_per_second": gain * plain.tokens_per_second,
        }

    grid = [
        [row(dense, expert, gain) for dense, gain in enumerate(line if has_dense else line[:1])]
        for expert, line in enumerate(gains if has_experts else gains[:1])
    ]
    rows = [one for line in grid for one in line]
    best = max(one["gain"] for one in rows)
    place = disk or "the weights in RAM"
    setting = f"{threads} thread{'' if threads == 1 else 's'} and {place}"
    basis = "Predicted by extrapolation" if plain.extrapolated else "Predicted"
    caption = f"{basis}. Without delays, the speed is {plain.tokens_per_second:,.1f} tok/s."
    method = (
        "The cost model plays one token's tasks on the chosen computer, at the speeds that "
        "microbenchmarks measured on this one. No model is timed. That computer has as much "
        "RAM as the model needs."
    )
    if not has_dense and not has_experts:
        return Answer("This model has no block that can be delayed", caption, (), method, rows)
    title = f"With {setting}, no delay makes decoding faster"
    if best > _SAME:
        enough = [one for one in rows if one["gain"] > max(best / _SAME, _SAME)]
        least = min(enough, key=lambda one: sum(one.get(name, 0) for name in _SYMBOLS))
        title = f"With {setting}, {_delays(least)} makes decoding {least['gain']:.2f}× as fast"

    cells = [[_cell(one, max(best, _BRIGHTEST)) for one in line] for line in grid]
    dense_axis = "δd, in layers", [str(delay) for delay in range(len(grid[0]))]
    expert_axis = "δe, in layers", [str(delay) for delay in range(len(grid))]
    name = "speed, as a multiple of the speed without delays"
    if has_dense and has_experts:
        picture = heat_map(cells, dense_axis, expert_axis, title=name)
    else:
        strip = [[cell for line in cells for cell in line]]
        x = dense_axis if has_dense else expert_axis
        picture = heat_map(strip, x, ("", [""]), title=name, height=120)
    method += f" The title names the shortest delay that comes within {_SAME - 1:.0%} of the best."
    return Answer(title, caption, [picture], method, rows)


def _delays(row: Row) -> str:
    return " with ".join(
        f"{symbol} = {row[name]}" for name, symbol in _SYMBOLS.items() if name in row
    )


def _cell(row: Row, brightest: float) -> Cell:
    hover = f"{_delays(row)}: {row['tokens_per_second']:,.1f} tok/s"
    return Cell(max(row["gain"] - 1, 0) / (brightest - 1), f"{row['gain']:.2f}×", hover)
