"""The text on the first screen: each prompt in bold, and then what the model wrote."""

from collections.abc import Sequence

from cflow_lab.drawing.answer import Answer
from cflow_lab.drawing.markup import escape
from cflow_lab.session.subject import Subject


def story_answer(
    subject: Subject,
    prompts: Sequence[str],
    replies_html: Sequence[str],
    caption: str = "",
    status_html: str = "",
) -> Answer:
    """By default the caption names the writer. The last prompts may have no reply yet."""
    assert subject.writer
    writer = "the small trained" if subject.writer.checkpoint else "this"
    gap = "\n" if subject.is_chat else ""
    turns = [
        f"<b>{escape(words)}</b>{gap}{reply}"
        for words, reply in zip(prompts, replies_html, strict=False)
    ]
    story = "\n".join(turns) + status_html
    look = "cf-text cf-chat" if len(prompts) > 1 else "cf-text"
    html = f'<div class="{look}" tabindex="0"><div>{story}</div></div>'
    return Answer("", caption or f"Written by {writer} model", table_html=html)
