"""The probabilities of the token after the prompt, beside those of the original model."""

from collections.abc import Sequence

from cflow_lab.drawing.answer import PAGE_WIDTH, Answer, Picture
from cflow_lab.drawing.colours import BLUE, GREY
from cflow_lab.drawing.labels import drawn_key, shortened, swatch, text_width
from cflow_lab.drawing.markup import RIGHT_ALIGNED, hover_title, rect, text_at
from cflow_lab.session.scores import Candidate, NextToken
from cflow_lab.views.quality.divergence_figure import KL_MEANING, kl_text

_BAR_HEIGHT, _ROW_HEIGHT, _ROOM_FOR_NUMBER = 13, 32, 56


def next_token_answer(result: NextToken, prompt: str, basis: str) -> Answer:
    """`basis` says which two models were compared."""
    theirs = max(result.candidates, key=lambda one: one.original)
    ours = max(result.candidates, key=lambda one: one.current)
    title = (
        f"These settings expect {_quoted(ours.text)} next ({_percent(ours.current)}), but the "
        f"original expects {_quoted(theirs.text)} ({_percent(theirs.original)})"
    )
    if ours is theirs:
        title = (
            f"Both expect {_quoted(ours.text)} next: these settings with {_percent(ours.current)}, "
            f"and the original with {_percent(ours.original)}"
        )
    ending = prompt if len(prompt) <= 50 else f"…{prompt[-50:]}"
    rows = [
        {"token": one.text, "token_id": one.token_id}
        | {"original_probability": one.original, "probability": one.current}
        for one in result.candidates
    ]
    return Answer(
        title,
        f"Measured after {_quoted(ending)}, where the KL is {kl_text(result.kl)} nats. {basis}",
        [_paired_bars(result.candidates)],
        "Both models read the prompt, and the softmax of their logits gives these probabilities. "
        "The likeliest tokens of each model are shown. A space at the start of a token belongs to "
        f"it. {KL_MEANING} One position says little about a model, so measure a whole text too.",
        rows,
    )


def _paired_bars(candidates: Sequence[Candidate]) -> Picture:
    labels = [shortened(_quoted(one.text), PAGE_WIDTH / 3) for one in candidates]
    left = max(map(text_width, labels)) + 8
    likeliest = max(max(one.original, one.current) for one in candidates)
    scale = (PAGE_WIDTH - left - _ROOM_FOR_NUMBER) / likeliest
    key = [("the original model", swatch(GREY)), ("these settings", swatch(BLUE))]
    key_body, top = drawn_key(key, left, PAGE_WIDTH)
    parts = [key_body]
    for one, label in zip(candidates, labels, strict=True):
        hover = f"Token {one.token_id}: {one.original:.4%} originally, and {one.current:.4%} now"
        row = [hover_title(hover), text_at(left - 6, top + 22, label, RIGHT_ALIGNED)]
        for place, (share, tint) in enumerate([(one.original, GREY), (one.current, BLUE)]):
            y = top + 5 + place * _BAR_HEIGHT
            row.append(rect(left, y, scale * share, _BAR_HEIGHT - 1, f'fill="{tint}"'))
            row.append(text_at(left + scale * share + 4, y + 10, _percent(share)))
        parts.append(f"<g>{''.join(row)}</g>")
        top += _ROW_HEIGHT
    return Picture("".join(parts), PAGE_WIDTH, top + 2)


def _quoted(text: str) -> str:
    """With its spaces kept, and its line breaks and other unseen characters spelt out."""
    seen = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return "“" + seen.replace(" ", "\N{NO-BREAK SPACE}") + "”"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "<0.1%"
