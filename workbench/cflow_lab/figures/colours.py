"""One colour for each kind of thing, from Okabe and Ito's colour-blind-safe palette."""

BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
PURPLE = "#cc79a7"
RED = "#d55e00"
SKY = "#56b4e9"
GREY = "#8a8a8a"
_COLOURS = {
    "attention": BLUE,
    "scan": SKY,
    "dense": ORANGE,
    "experts": GREEN,
    "read": PURPLE,
    "disk stall": f"{PURPLE}66",
    "wait": f"{GREY}44",
    "weights": GREY,
    "activations": RED,
    "KV cache": BLUE,
    "measured": BLUE,
    "roof": RED,
}


def colour(kind: str) -> str:
    return _COLOURS.get(kind, GREY)
