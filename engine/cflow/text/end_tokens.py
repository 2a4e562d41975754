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
    if {"<|return|>", "<|call|>"} <= ends or {"<|calls|>", "<|flush|>"} <= ends:
        ends.discard("<|end|>")  # here it ends the model's reasoning, and the answer follows
    return ends


def in_order(declared: Iterable[int], others: Iterable[int]) -> tuple[int, ...]:
    """A card's `eos_ids`. The declared ones lead, since the first also separates documents."""
    return tuple(dict.fromkeys([*sorted(declared), *sorted(others)]))
