"""The probabilities of the token after the prompt, beside those of the original model."""

from collections.abc import Sequence

from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.charts import Axis, Chart, Trace, hovering, plain
from cflow_lab.drawing.colours import BLUE, GREY
from cflow_lab.session.scores import Candidate, NextToken
from cflow_lab.views.quality.divergence_figure import KL_MEANING, kl_text

_ROW_HEIGHT, _AXIS_HEIGHT = 34, 70  # in pixels
_LABEL_LETTERS = 20  # hovering shows the whole token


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


def _paired_bars(candidates: Sequence[Candidate]) -> Chart:
    """Rows go by number, since two tokens can have the same text."""

    def bars(name: str, shares: Sequence[float], tint: str) -> Trace:
        hovers = [
            f"{_quoted(one.text)}, token {one.token_id}\n{name}: {share:.3%}"
            for one, share in zip(candidates, shares, strict=True)
        ]
        return hovering(hovers) | {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "x": [100 * share for share in shares],
            "y": list(range(len(shares))),
            "marker": {"color": tint},
            "text": [plain(_percent(share)) for share in shares],
            "textposition": "outside",
            "constraintext": "none",
            "cliponaxis": False,
        }

    traces = [
        bars("the original model", [one.original for one in candidates], GREY),
        bars("these settings", [one.current for one in candidates], BLUE),
    ]
    labels = [
        _quoted(one.text[:_LABEL_LETTERS] + "…" * (len(one.text) > _LABEL_LETTERS))
        for one in candidates
    ]
    rows = Axis("next token", ticks=list(enumerate(labels))).layout()
    layout = {
        "xaxis": Axis("probability, %", zero=True).layout() | {"showgrid": True},
        "yaxis": rows | {"autorange": "reversed", "showgrid": False},
    }
    return Chart(traces, layout, height=len(candidates) * _ROW_HEIGHT + _AXIS_HEIGHT)


def _quoted(text: str) -> str:
    """With its spaces kept, and its line breaks and other unseen characters spelt out."""
    seen = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return "“" + seen.replace(" ", "\N{NO-BREAK SPACE}") + "”"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "<0.1%"
