"""The tokens that end a reply, known by their text. Many files name only the end of a document."""

from collections.abc import Iterable

_END_OF_TURN = frozenset(
    {
        *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<｜end▁of▁sentence｜>"),
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "[e~["),
        *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
        *("<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    }
)


def ends_among(tokens: Iterable[str]) -> set[str]:
    """The tokens, among these, at which llama.cpp stops."""
    ends = set(_END_OF_TURN.intersection(tokens))
    return ends - pauses_among(ends)


def pauses_among(tokens: Iterable[str]) -> set[str]:
    """The tokens that look like ends, but only end a part of a reply. In gpt-oss's chat format,
    <|end|> ends the reasoning, and the answer follows."""
    ends = _END_OF_TURN.intersection(tokens)
    has_parts = {"<|return|>", "<|call|>"} <= ends or {"<|calls|>", "<|flush|>"} <= ends
    return {"<|end|>"} if has_parts else set()


def in_order(declared: Iterable[int], others: Iterable[int]) -> tuple[int, ...]:
    """A card's `eos_ids`. The declared ones lead, since the first also separates documents."""
    return tuple(dict.fromkeys([*sorted(declared), *sorted(others)]))
