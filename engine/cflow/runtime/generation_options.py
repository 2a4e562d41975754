"""The keywords that every call which generates takes. Each is declared once, here."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeVar

from cflow.errors import brief, check_int, check_number, require
from cflow.runtime.keywords import check_keywords, spell_out
from cflow.text.generation_config import check_stop_strings

DEFAULT_MAX_TOKENS = 64
Method = TypeVar("Method", bound=Callable[..., Any])


def _option(default: object, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """One call's options. Where an option is None, the model's generation config decides."""

    max_tokens: int | None = _option(
        None, f"the most tokens to write: the generation config's limit, or {DEFAULT_MAX_TOKENS}"
    )
    temperature: float = _option(0.0, "0 takes the likeliest token, and more than 0 samples")
    sample_top_k: int | None = _option(None, "sample among this many of the likeliest tokens")
    top_p: float = _option(1.0, "sample among the fewest tokens that hold this much probability")
    min_p: float = _option(0.0, "sample among tokens with this share of the best one's probability")
    repetition_penalty: float | None = _option(
        None, "above 1, tokens of the context get less likely: the generation config's, or 1"
    )
    seed: int | None = _option(None, "makes sampling repeatable")
    stop: str | Sequence[str] | None = _option(
        None, "end before this string, or any of a list: the generation config's, or none"
    )
    stop_at_eos: bool = _option(True, "end at the model's end token")
    template_options: Mapping[str, Any] | None = _option(
        None, 'in a chat, variables for the template, such as {"enable_thinking": False}'
    )

    @classmethod
    def of(cls, given: Mapping[str, Any], *, chat: bool) -> Self:
        """The options that a user's keywords give. Those may be misspelt."""
        require(
            "top_k" not in given,
            "top_k is the number of experts that a token uses, which is set when a model is "
            "loaded. To sample among the likeliest tokens, use sample_top_k, with a temperature.",
        )
        check_keywords("An option for generating", given, [option.name for option in fields(cls)])
        options = cls(**given)
        require(
            chat or not options.template_options,
            "template_options are for the chat template, which this call does not use. "
            "Give chat=True, or use a sequence's chat().",
        )
        return options

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("min_p", self.min_p, 0, 1)
        for name, least in (("max_tokens", 0), ("sample_top_k", 1), ("seed", 0)):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), least)
        if self.repetition_penalty is not None:
            check_number("repetition_penalty", self.repetition_penalty, 1e-3, 1e3)
        if self.stop is not None:
            check_stop_strings("stop", self.stop)
        variables = {} if self.template_options is None else self.template_options
        require(
            isinstance(variables, Mapping)
            and all(isinstance(name, str) and name != "messages" for name in variables),
            "template_options must be a dictionary of the template's variables other than "
            f'messages, such as {{"enable_thinking": False}}, not {brief(variables)}.',
        )

    def overriding(self, rules: Mapping[str, Any]) -> dict[str, Any]:
        """A generation config's rules, with the caller's choices in their place."""
        chosen = {
            "max_new_tokens": self.max_tokens,
            "repetition_penalty": self.repetition_penalty,
            "stop_strings": self.stop,
        }
        return {**rules, **{key: value for key, value in chosen.items() if value is not None}}


def takes_generation_options(method: Method) -> Method:
    """Spell a method's `**options` out in its signature and docstring, for help() and Jupyter."""
    options = fields(GenerationOptions)
    spell_out(method, {option.name: option.default for option in options})
    lines = [f"    {option.name}: {option.metadata['help']}" for option in options]
    method.__doc__ = "\n".join([inspect.getdoc(method) or "", "", "Options:", *lines])
    return method
