"""Sizes in bytes, and how they are written."""

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def size_text(size_bytes: float) -> str:
    units = ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"))
    unit, name = next((pair for pair in units if size_bytes >= pair[0]), (1, "bytes"))
    digits = 3 if size_bytes < 1000 * unit else 4
    return f"{size_bytes / unit:.{digits}g} {name}"
