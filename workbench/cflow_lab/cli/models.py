"""Commands on one model: generate, chat, convert, inspect, perplexity and train."""

import dataclasses
import os
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import cflow
from cflow.errors import require
from cflow.formats.container import MAGIC, open_container
from cflow.formats.loading import is_config, spec_named
from cflow.host.files import as_path, check_writable
from cflow.runtime.speculation import Draft
from cflow.training.settings import FINE_TUNING, Settings, TrainingStep
from cflow.weights.model import REPAIRED, TRAINED, Model
from cflow.weights.tiles import tile_name
from cflow_lab.cli.common import (
    MODEL_HELP,
    MODEL_KNOBS,
    TEXT_HELP,
    Arguments,
    add_engine_flags,
    add_model_flags,
    chosen,
    command,
    engine_options,
    model_of,
    parse_bytes,
    parse_tile,
    print_json,
    progress_bar,
)

_SAMPLING = ("max_tokens", "temperature", "top_p", "seed")


def add_commands(commands: Any) -> None:
    _generate_flags(command(commands, "generate", generate))
    _chat_flags(command(commands, "chat", chat))
    _convert_flags(command(commands, "convert", convert))
    command(commands, "inspect", inspect).add_argument("file", metavar="FILE", help=MODEL_HELP)
    _perplexity_flags(command(commands, "perplexity", perplexity))
    _train_flags(command(commands, "train", train))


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


def _convert_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("out", metavar="OUT", help="a .cflow, .vflow or .safetensors")
    parser.add_argument(
        "--tile", type=parse_tile, default=None, help="such as 128x256, or row_major"
    )
    parser.add_argument(
        "--calibrate", metavar="TEXT", help=f"choose Q4_0 scales on this text: {TEXT_HELP}"
    )


def _perplexity_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("text", metavar="TEXT", help=TEXT_HELP)
    parser.add_argument(
        "--context", type=int, metavar="N", help="tokens in a window (default: 1024)"
    )
    parser.add_argument("--max-tokens", type=int, metavar="N")
    parser.add_argument("--json", action="store_true")
    add_engine_flags(parser, without=["context", "sequences"])


def _train_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser, quant=False)
    parser.add_argument(
        "--continue",
        dest="continues",
        action="store_true",
        help="start from MODEL's weights and keep its tokenizer (default: start from scratch)",
    )
    parser.add_argument(
        "--teacher", metavar="MODEL", help="learn this model's predictions, not the text's tokens"
    )
    parser.add_argument(
        "--tensors",
        action="append",
        metavar="PATTERN",
        help="with --continue, train only these, such as 'dense.1[2-9].*'; may be repeated",
    )
    parser.add_argument(
        "--corpus",
        default="tinystories",
        help=f"tinystories (default), sampled (offline), or {TEXT_HELP}",
    )
    parser.add_argument("--validation", metavar="TEXT", help="default: the last 3%% of the corpus")
    parser.add_argument(
        "--out",
        help="the checkpoint, which a second run resumes (default: runs/NAME.safetensors, "
        "or runs/NAME-continued.safetensors)",
    )
    parser.add_argument(
        "--limit-bytes", type=parse_bytes, metavar="SIZE", help="of the corpus (default: 20 MB)"
    )
    for field in dataclasses.fields(Settings):
        tuning = getattr(FINE_TUNING, field.name)
        other = "" if tuning == field.default else f", or {tuning} with --continue"
        parser.add_argument(
            f"--{field.name.replace('_', '-')}",
            type=type(field.default),
            help=f"default: {field.default}{other}",
        )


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


def convert(given: Arguments) -> None:
    """Write a model as a .cflow or a .vflow, one tensor at a time, or as a checkpoint."""
    check_writable(as_path(given.out))
    head = chosen(given, ["head_quant"])
    if given.calibrate:
        require(given.quant in (None, "q4_0"), "--calibrate makes Q4_0 weights. Leave --quant out.")
        given.quant = given.head_quant = None
    model = model_of(given)
    if given.calibrate:
        with progress_bar("Calibrating", " tokens") as progress:
            model = cflow.calibrate(model, given.calibrate, progress=progress, **head)
    with progress_bar("Writing", "B") as progress:
        cflow.save(model, given.out, progress=progress, **chosen(given, ["tile"]))
    written = cflow.load(given.out).quant  # row-major stores some formats as Q8_0
    print(f"Wrote {given.out}: {as_path(given.out).stat().st_size / 1e6:,.1f} MB, {written}.")


def inspect(given: Arguments) -> None:
    """Describe a model, and verify the checksums of a .cflow or .vflow."""
    path = as_path(given.file)
    model = None
    facts = {}
    if path.suffix.lower() in MAGIC:
        with progress_bar("Verifying", "B", delay_seconds=1) as progress:
            container = open_container(path, verify=True, progress=progress)
        model, layout = container.model, container.packed.layout
        facts["format"] = (
            f"{container.kind}, version {container.version}, tiles {tile_name(layout.tile)}"
        )
        facts["size"] = (
            f"{layout.size_bytes / 1e6:,.1f} MB of weights, "
            f"{layout.bank_bytes / 1e6:,.1f} MB of them in the expert bank"
        )
        facts["checksums"] = f"all {len(container.checksums) + 1} are right"
    elif not is_config(path):
        model = cflow.load(given.file)
    spec = model.spec if model else cflow.load_spec(given.file)
    facts |= {"spec": repr(spec), "parameters": f"{spec.parameters:,}"}
    if model:
        facts["weights"] = f"{model.quant}, {model.origin}"
        facts["tokenizer"] = (
            f"{model.tokenizer.get_vocab_size():,} tokens" if model.tokenizer else "none"
        )
    for name, fact in (facts | {"at 4 bits": repr(cflow.traffic(spec))}).items():
        print(f"{name:<12}{fact}")


def perplexity(given: Arguments) -> None:
    """Measure how well a model predicts a text."""
    model = model_of(given)
    with progress_bar("Scoring", " tokens", delay_seconds=1) as progress:
        result = cflow.perplexity(
            model,
            given.text,
            progress=progress,
            **chosen(given, ["max_tokens"]),
            **engine_options(given),
        )
    if given.json:
        print_json(dataclasses.asdict(result))
    else:
        print(result)


def train(given: Arguments) -> None:
    """Train MODEL from scratch, or --continue from its weights. Ctrl-C saves; a rerun resumes."""
    from tqdm import tqdm

    start = _start_of_training(given)
    name = f"{start.spec.name}-continued" if isinstance(start, Model) else start.name
    out = given.out or f"runs/{as_path(name).name}.safetensors"
    options = chosen(
        given,
        [
            "tensors",
            "validation",
            "limit_bytes",
            *(field.name for field in dataclasses.fields(Settings)),
        ],
    )
    if given.teacher is not None:
        options["teacher"] = cflow.load(given.teacher)
    loss_name = "KL from the teacher" if given.teacher else "loss"
    leader = os.environ.get("RANK", "0") == "0"  # under torchrun, one process does the talking
    if leader and given.teacher and not given.continues:
        print("Note: without --continue, the student starts from random weights.", file=sys.stderr)
    with tqdm(desc="Training", unit=" steps", disable=not leader) as bar:

        def show(step: TrainingStep) -> None:
            if bar.total is None:
                bar.total = step.steps
                bar.n = step.step - 1
                bar.initial = step.step - 1
            bar.set_postfix(loss=f"{step.loss:.3f}", refresh=False)
            bar.update()
            if step.validation_loss is not None:
                bar.write(f"step {step.step}: validation {loss_name} {step.validation_loss:.4f}")

        training = cflow.train(start, given.corpus, out, on_step=show, **options).card.training
    if leader:
        steps = Settings(training["tokens"], training["batch"], training["sequence"]).steps
        ending = "" if training["step"] == steps else " The same command resumes it."
        print(f"Saved {out} after {training['step']} of {steps} steps.{ending}")


def _start_of_training(given: Arguments) -> Model | cflow.ModelSpec:
    knobs = chosen(given, MODEL_KNOBS)
    if not given.continues:
        require(
            not given.tensors, "--tensors would leave the other tensors random. Add --continue."
        )
        return spec_named(given.model, given.size, **knobs)
    require(
        not given.size and not is_config(given.model),
        "--continue needs trained weights, which a preset with --size or a config does not have. "
        "Name a model, or leave --continue out.",
    )
    return cflow.load(given.model, **knobs)
