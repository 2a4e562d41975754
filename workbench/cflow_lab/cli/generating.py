"""Commands that write text: generate and chat."""

import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import cflow
from cflow.errors import require
from cflow.runtime.speculation import Draft
from cflow.weights.model import REPAIRED, TRAINED, Model
from cflow_lab.cli.common import (
    Arguments,
    add_engine_flags,
    add_model_flags,
    chosen,
    command,
    engine_options,
    model_of,
)
from cflow_lab.cli.output import progress_bar

_SAMPLING = ("max_tokens", "temperature", "top_p", "seed")


def add_commands(commands: Any) -> None:
    _generate_flags(command(commands, "generate", generate))
    _chat_flags(command(commands, "chat", chat))


def _generate_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--prompt", required=True, help="text; for a model without a tokenizer, ids such as '1 2 3'"
    )
    parser.add_argument(
        "--chat", action="store_true", help="put the prompt in the model's chat template"
    )
    _sampling_flags(parser)


def _chat_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message to begin with")
    _sampling_flags(parser)


def _sampling_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--max-tokens", type=int, default=200, metavar="N")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy (default: 0.7)")
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--seed", type=int)
    parser.add_argument(
        "--draft",
        metavar="lookup|MODEL",
        help="guess tokens ahead, from the context or with a smaller model; the text is the same",
    )
    add_engine_flags(parser, without=["sequences"])


def generate(given: Arguments) -> None:
    """Continue a prompt."""
    model = model_of(given)
    prompt = given.prompt
    if model.tokenizer is None:
        words = prompt.replace(",", " ").split()
        require(
            all(word.isdecimal() for word in words),
            "This model has no tokenizer. Give token ids, as in --prompt '1 2 3'.",
        )
        prompt = list(map(int, words))
    draft = _draft_of(given)
    with _start_engine(model, given) as engine:
        tokens = engine.generate(prompt, chat=given.chat, draft=draft, **chosen(given, _SAMPLING))
        if not given.chat:
            print(given.prompt, end="")
        drafted = []
        for token in tokens:
            print(token.text if model.tokenizer else f" {token.id}", end="", flush=True)
            drafted.append(token.drafted)
        print(flush=True)
        if draft:
            _report_guesses(model, drafted)


def chat(given: Arguments) -> None:
    """Talk to a model, one message a line. Ctrl-C stops a reply, and Ctrl-D ends the chat."""
    model = model_of(given)
    require(
        model.card.chat_template,
        f"{model.spec.name} has no chat template. Use `cflow-lab generate`, or a chat model such "
        "as HuggingFaceTB/SmolLM2-135M-Instruct.",
    )
    opening = [{"role": "system", "content": given.system}] if given.system else []
    draft = _draft_of(given)
    with _start_engine(model, given) as engine:
        sequence = engine.sequence()
        for line in _typed_lines():
            messages = [*opening, {"role": "user", "content": line}]
            opening = []
            reply = sequence.chat(messages, draft=draft, **chosen(given, _SAMPLING))
            drafted = []
            with suppress(KeyboardInterrupt):
                for token in reply:
                    print(token.text, end="", flush=True)
                    drafted.append(token.drafted)
            print(flush=True)
            if draft:
                _report_guesses(model, drafted)


def _draft_of(given: Arguments) -> Draft:
    """Floats are rounded, or a small draft model could have more bytes than the large one."""
    if given.draft is None:
        return None
    if given.draft == "lookup":
        return "lookup"
    draft = cflow.load(given.draft)
    return draft.replace(quant="q4_0") if draft.quant == "f32" else draft


def _report_guesses(model: Model, drafted: list[bool]) -> None:
    """On standard error, so that the output is the same as without --draft."""
    if model.spec.graph.has("scan"):
        print("Note: nothing was guessed, because a scan cannot go back.", file=sys.stderr)
    elif drafted:
        accepted, count = sum(drafted), len(drafted)
        print(
            f"Speculation: {accepted} of {count} tokens ({accepted / count:.0%}) were accepted "
            "guesses, which took no step of their own.",
            file=sys.stderr,
        )


def _typed_lines() -> Iterator[str]:
    """The lines of standard input that are not blank."""
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _start_engine(model: Model, given: Arguments) -> cflow.Engine:
    if model.origin not in (TRAINED, REPAIRED):
        print(f"Note: the weights are {model.origin}.", file=sys.stderr)
    with progress_bar("Laying out the weights", "B", delay_seconds=2) as progress:
        engine = cflow.Engine(model, progress=progress, **engine_options(given))
    if given.storage not in (None, "ram"):
        print(f"Note: weights come by {engine.storage_mode}.", file=sys.stderr)
    return engine
