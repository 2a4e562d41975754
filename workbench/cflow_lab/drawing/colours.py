"""One colour for each kind of thing, from Okabe and Ito's colour-blind-safe palette."""

from cflow.blocks.kinds import MIXERS, SUBLAYERS

BLOCK_TITLES = {name: kind.title for name, kind in SUBLAYERS.items()}  # the blocks with a colour
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
PURPLE = "#cc79a7"
RED = "#e41a1c"  # from ColorBrewer, since the vermilion of Okabe and Ito is taken for orange
SKY = "#56b4e9"
YELLOW = "#f0e442"
GREY = "#8a8a8a"
PLUM = "#aa4499"  # from Paul Tol's palette, for what is not a part of the model
_COLOURS = {
    **dict.fromkeys(MIXERS, SKY),  # whatever takes the place of attention is a lighter blue
    "attention": BLUE,
    "dense": ORANGE,
    "layer_embedding": "#f2cf80",  # a small FFN, so a lighter orange
    "experts": GREEN,
    "read": PURPLE,
    "hit": GREEN,
    "guess": PLUM,
    "wasted": RED,
    "guessing": f"{GREEN}70",
    "disk stall": f"{PURPLE}88",
    "wait": f"{GREY}66",
    "weights": GREY,
    "activations": RED,
    "one operator, any cause": SKY,
    "KV cache": YELLOW,
    "recurrent states": SKY,
    "expert cache": GREEN,
    "the program": PLUM,
    "the paper's formula": PLUM,
    "compulsory": GREY,
    "capacity": RED,
    "conflict": PLUM,
    "all causes": SKY,
    "measured": BLUE,
    "roof": RED,
}


def colour(kind: str) -> str:
    return _COLOURS.get(kind, GREY)


def ink_on(tint: str) -> str:
    """The colour of text that can be read on `tint`."""
    return "white" if tint == BLUE else "black"
