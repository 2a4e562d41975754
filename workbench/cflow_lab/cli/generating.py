"""Commands that write text: generate and chat."""

from __future__ import annotations

import json
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import cflow
from cflow import CflowError, Model, Token
from cflow.errors import require
from cflow.quants.formats import all_floats
from cflow_lab.cli.common import (
    Arguments,
    add_engine_flags,
    add_model_flags,
    chosen,
    command,
    engine_options,
    model_of,
)
from cflow_lab.cli.output import as_json, note, progress_bar

if TYPE_CHECKING:
    from cflow.runtime.draft.speculation import Draft
    from cflow.runtime.reply import Reply


_MAX_TOKENS = 200
_SAMPLING = ("temperature", "sample_top_k", "top_p", "min_p", "repetition_penalty", "seed")
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TOP_K_HINT = (
    "--top-k is the number of experts that a token uses. To sample among the likeliest tokens, "
    "use --sample-top-k."
)


def add_commands(commands: Any) -> None:
    parser = command(commands, "generate", generate)
    add_model_flags(parser)
    parser.add_argument(
        "--prompt", required=True, help="text; for a model without a tokenizer, ids such as '1 2 3'"
    )
    parser.add_argument(
        "--chat", action="store_true", help="put the prompt in the model's chat template"
    )
    _sampling_flags(parser)

    parser = command(commands, "chat", chat)
    add_model_flags(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message to begin with")
    _sampling_flags(parser)


def _sampling_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the reply")
    group.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        help=f"default: the limit in the model's generation config, or {_MAX_TOKENS}",
    )
    group.add_argument(
        "--stop",
        action="append",
        type=_unescaped,
        metavar="TEXT",
        help=r"end before this text, in which \n is a new line, \t a tab and \\ a backslash; may "
        "be repeated",
    )
    group.add_argument("--temperature", type=float, default=0.7, help="0 is greedy (default: 0.7)")
    group.add_argument(
        "--sample-top-k", type=int, metavar="N", help="sample among the N likeliest tokens"
    )
    group.add_argument(
        "--top-p",
        type=float,
        default=0.9,
        metavar="P",
        help="sample among the fewest tokens that hold this much probability (default: 0.9)",
    )
    group.add_argument(
        "--min-p",
        type=float,
        metavar="P",
        help="sample among tokens with at least this share of the best one's probability",
    )
    group.add_argument(
        "--repetition-penalty",
        type=float,
        metavar="NUMBER",
        help="above 1, tokens of the context get less likely (default: the model's, or 1)",
    )
    group.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    group.add_argument(
        "--template-option",
        action="append",
        type=_template_option,
        metavar="KEY=VALUE",
        help="a variable for the chat template, such as enable_thinking=false; VALUE is JSON, or "
        "else text; may be repeated",
    )
    group.add_argument(
        "--draft",
        metavar="lookup|MODEL",
        help="guess tokens ahead, from the context or with a smaller model; the text is the same",
    )
    add_engine_flags(parser, without=["sequences"])


def _unescaped(text: str) -> str:
    """The text with its escapes read. A shell passes "\\n" on as two characters."""
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], text)


def _template_option(text: str) -> tuple[str, Any]:
    """The name and the value in KEY=VALUE. Python's False is read too, since a template would take
    the text "False" for true."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key.isidentifier() and equals):
        raise ArgumentTypeError(f"{text!r} is not of the form enable_thinking=false.")
    try:
        return key, json.loads(_PYTHON_WORDS.get(value.capitalize(), value))
    except ValueError:
        if value.startswith(("[", "{")):
            raise ArgumentTypeError(f"The value in {text!r} is not valid JSON.") from None
        return key, value


def generate(given: Arguments) -> None:
    """Continue a prompt."""
    require(
        given.chat or not given.template_option,
        "--template-option is for the chat template. Add --chat.",
    )
    model = _model_of(given)
    prompt = given.prompt
    if model.tokenizer is None:
        words = prompt.replace(",", " ").split()
        if not all(word.isdecimal() for word in words):
            raise model.no_tokenizer_error("Give token ids, as in --prompt '1 2 3'.")
        prompt = list(map(int, words))
    draft = _draft_of(given)
    with _start_engine(model, given) as engine:
        reply = engine.generate(prompt, chat=given.chat, draft=draft, **_options(model, given))
        if not (given.chat or given.json):
            print(given.prompt, end="")
        tokens = list(_streamed(reply, model, given))
        _finish(reply, tokens, model, given)


def chat(given: Arguments) -> None:
    """Talk to a model, one message a line. Ctrl-C stops a reply, and Ctrl-D ends the chat."""
    model = _model_of(given)
    require(
        model.card.chat_template,
        f"{model.spec.name} has no chat template. Use `cflow-lab generate`, or a chat model such "
        "as HuggingFaceTB/SmolLM2-135M-Instruct.",
    )
    opening = [{"role": "system", "content": given.system}] if given.system else []
    draft = _draft_of(given)
    with _start_engine(model, given) as engine:
        sequence = engine.sequence()
        for line in _typed_lines(given):
            messages = [*opening, {"role": "user", "content": line}]
            opening = []
            reply = sequence.chat(messages, draft=draft, **_options(model, given))
            tokens: list[Token] = []
            with suppress(KeyboardInterrupt):
                tokens.extend(_streamed(reply, model, given))
            _finish(reply, tokens, model, given)


def _model_of(given: Arguments) -> Model:
    """The command's model. Other programs sample with --top-k, so whoever gives it is told what it
    means here."""
    if given.top_k is None:
        return model_of(given)
    try:
        model = model_of(given)
    except CflowError as error:
        if "top_k" in str(error):
            raise CflowError(f"{error} {_TOP_K_HINT}") from None
        raise
    require(model.spec.graph.has_experts, f"{model.spec.name} has no experts. {_TOP_K_HINT}")
    note(_TOP_K_HINT)
    return model


def _options(model: Model, given: Arguments) -> dict[str, Any]:
    options = chosen(given, [*_SAMPLING, "max_tokens", "stop"])
    if not model.card.generation.keys() & {"max_new_tokens", "max_length"}:
        options.setdefault("max_tokens", _MAX_TOKENS)
    return options | {"template_options": dict(given.template_option or ())}


def _streamed(reply: Reply, model: Model, given: Arguments) -> Iterator[Token]:
    """The reply's tokens. Without --json, each is printed as it comes."""
    for token in reply:
        if not given.json:
            print(token.text if model.tokenizer else f" {token.id}", end="", flush=True)
        yield token


def _finish(reply: Reply, tokens: list[Token], model: Model, given: Arguments) -> None:
    """End the reply's line, which with --json is one object, and say if the reply was cut."""
    print(as_json(_described(reply, tokens)) if given.json else "", flush=True)
    if reply.finish_reason == "max_tokens":
        note("the reply reached its limit of tokens. A larger --max-tokens lets it go on.")
    elif reply.finish_reason == "context_full":
        note("the reply was cut because the context is full. --context sets its size.")
    if given.draft:
        _report_guesses(model, [token.drafted for token in tokens])


def _described(reply: Reply, tokens: list[Token]) -> dict[str, Any]:
    return {
        "text": "".join(token.text for token in tokens),
        "finish_reason": reply.finish_reason,
        "tokens": [
            {"id": token.id, "text": token.text, "log_probability": token.log_probability}
            for token in tokens
        ],
    }


def _draft_of(given: Arguments) -> Draft:
    """What --draft names, as `generate` takes it. Floats are rounded, or a small draft model could
    have more bytes than the large one."""
    if given.draft is None:
        return None
    if given.draft == "lookup":
        return "lookup"
    draft = cflow.load(given.draft)
    return draft.replace(quant="q4_0") if all_floats(draft.quant) else draft


def _report_guesses(model: Model, drafted: list[bool]) -> None:
    """Say how many guesses were accepted. That goes to standard error, so that the output is the
    same as without --draft."""
    if not model.spec.graph.rewind_positions:
        note("nothing was guessed, because this model's state cannot go back.")
    elif drafted:
        accepted, count = sum(drafted), len(drafted)
        print(
            f"Speculation: {accepted} of {count} tokens ({accepted / count:.0%}) were accepted "
            "guesses, which took no step of their own.",
            file=sys.stderr,
        )


def _typed_lines(given: Arguments) -> Iterator[str]:
    """The lines of standard input that are not blank."""
    is_prompted = sys.stdin.isatty() and sys.stdout.isatty() and not given.json
    with suppress(EOFError):
        while True:
            if line := input("> " if is_prompted else "").strip():
                yield line


def _start_engine(model: Model, given: Arguments) -> cflow.Engine:
    if model.is_random or model.is_rewired:
        note(f"the weights are {model.origin}.")
    with progress_bar("Laying out the weights", "B", delay_seconds=2) as progress:
        engine = cflow.Engine(model, progress=progress, **engine_options(given))
    if given.storage not in (None, "auto", "ram"):  # "auto" has said what it chose
        note(f"weights come by {engine.storage_mode}.")
    return engine
