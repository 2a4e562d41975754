"""Sizes in bytes, and how they are written."""

import re

from cflow.errors import brief, check_number, require

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_UNIT_BYTES = {
    **dict.fromkeys(("", "b", "byte", "bytes"), 1),
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}
_SIZE = re.compile(r"((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)")


def parse_size(size: str | float, name: str = "A size") -> int:
    """The bytes in a size such as "500MB", "8 GiB" or 5e8. A GB is 10⁹ bytes, and a GiB is 2³⁰.

    `name` is what an error calls the size.
    """
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.strip().lower())
        require(
            match and match[2] in _UNIT_BYTES,
            f"{name} must be a number of bytes, or have a unit as in 500MB or 1.5 GiB, not "
            f"{brief(size)}.",
        )
        assert match
        size = float(match[1]) * _UNIT_BYTES[match[2]]
    size_bytes = check_number(name, size, 0)
    require(
        not 0 < size_bytes < 1,
        f"{name} is a number of bytes, not a share, so {size_bytes:g} is too small. Add a unit, "
        "as in 500MB.",
    )
    return round(size_bytes)


def size_text(size_bytes: float) -> str:
    units = ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"))
    unit, name = next((pair for pair in units if size_bytes >= pair[0]), (1, "bytes"))
    digits = 3 if size_bytes < 999.5 * unit else 4  # three would round that up to "1e+03"
    return f"{size_bytes / unit:.{digits}g} {name}"
