"""The channels of gpt-oss's chat format, which is called harmony.

A reply has several parts, and a header before each names its channel. Reasoning is on the channel
"analysis", and the answer on "final":

    <|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>It is 4.

Other models' templates find the reasoning in an earlier reply by themselves. This one refuses a
reply as the model wrote it, and wants the reasoning under "thinking" and the rest under "content".
"""

import re

CHANNEL = "<|channel|>"
# A header may also name a tool and a format, and the reply may have been cut off within it.
_HEADER = re.compile(r"<\|channel\|>(\w*).*?(?:<\|message\|>|\Z)", re.DOTALL)
_END_OF_PART = re.compile(r"<\|(?:end|start)\|>")


def with_channels_apart(message: dict[str, str]) -> dict[str, str]:
    """The message as the template wants it. Only a reply that has headers is changed."""
    if message["role"] != "assistant" or CHANNEL not in message["content"]:
        return message
    _, *parts = _HEADER.split(message["content"])  # a channel, its text, the next channel...
    thinking: list[str] = []
    content: list[str] = []
    for channel, text in zip(parts[::2], parts[1::2], strict=True):
        (thinking if channel == "analysis" else content).append(_END_OF_PART.split(text)[0])
    reasoning = {"thinking": "\n".join(thinking)} if thinking else {}
    return message | reasoning | {"content": "\n".join(filter(None, content))}
