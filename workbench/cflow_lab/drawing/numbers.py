"""Numbers as text, with as many digits as a reader needs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cflow.measure.estimate import Ratio


def number_text(value: float) -> str:
    """Three significant digits, or all the digits before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def speed_text(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.{0 if tokens_per_second >= 100 else 1}f}"


def factor_text(factor: float) -> str:
    """Such as "1.25×"."""
    return f"{factor:{_style_for(factor)}}×"


def ratio_text(ratio: Ratio) -> str:
    """A factor with its interval in brackets, unless that is unbounded."""
    style = _style_for(ratio.value)
    interval = f" ({ratio.low:{style}} to {ratio.high:{style}})" if ratio.high < math.inf else ""
    return factor_text(ratio.value) + interval


def _style_for(factor: float) -> str:
    return ",.0f" if factor >= 100 else ".2f" if factor >= 0.1 else ".2g"


def perplexity_text(perplexity: float) -> str:
    if perplexity >= 1e7:
        return f"{perplexity:.0e}"
    return f"{perplexity:,.{0 if perplexity >= 1000 else 1 if perplexity >= 100 else 2}f}"


def time_text(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    if seconds >= 1e-3:
        return f"{1e3 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"
    return f"{1e6 * seconds:.{0 if seconds >= 1e-5 or not seconds else 1}f} µs"
