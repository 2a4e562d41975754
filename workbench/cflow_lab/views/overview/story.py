"""The text on the first screen: each prompt in bold, and then what the model wrote."""

from collections.abc import Sequence
from itertools import groupby

from cflow import Token
from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.markup import escape, link
from cflow_lab.session.live.conversation import GO_ON, CutShort
from cflow_lab.session.subject import Subject


def story_answer(
    subject: Subject,
    prompts: Sequence[str],
    replies_html: Sequence[str],
    caption: str = "",
    status_html: str = "",
) -> Answer:
    """The prompts and the replies. By default the caption names the writer. The last prompts may
    have no reply yet."""
    assert subject.writer
    writer = "the small trained" if subject.writer.checkpoint else "this"
    gap = "\n" if subject.is_chat else ""
    turns = [
        reply if words == GO_ON else f"\n\n<b>{escape(words)}</b>{gap}{reply}"
        for words, reply in zip(prompts, replies_html, strict=False)
    ]
    story = "".join(turns).lstrip() + status_html
    look = "cf-text cf-chat" if subject.is_chat else "cf-text"
    html = f'<div class="{look}" tabindex="0"><div>{story}</div></div>'
    return Answer("", caption or f"Written by {writer} model", table_html=html)


def endings(prompts: Sequence[str], replies: Sequence[str], *, is_chat: bool) -> list[str]:
    """The HTML that follows each reply. It marks one that was cut short and not carried on."""
    ends = []
    for reply, prompt, next_prompt in zip(replies, prompts, [*prompts[1:], None], strict=False):
        if not isinstance(reply, CutShort) or next_prompt == GO_ON:
            ends.append("" if reply or prompt == GO_ON else " (The model wrote nothing.)")
        elif reply.is_final:
            ends.append("… <i>(the context is full)</i>")
        else:
            go_on = link("Go on", "go-on:") if is_chat and next_prompt is None else ""
            ends.append(f"… <i>(cut short)</i> {go_on}")
    return ends


def marked_text(tokens: Sequence[Token]) -> str:
    """The tokens as HTML, with the accepted guesses marked. The style sheet both underlines and
    tints a mark."""
    parts = []
    for drafted, run in groupby(tokens, key=lambda token: token.drafted):
        words = escape("".join(token.text for token in run))
        parts.append(f'<mark class="cf-drafted">{words}</mark>' if drafted and words else words)
    return "".join(parts)
