"""The JSON that every file of ours carries: the spec, the graph, the tokenizer and the card."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from cflow.errors import CflowError, check_choice, check_int, require
from cflow.model.spec import ModelSpec, describe_spec, needs_version_2, spec_from_json
from cflow.quants.formats import QUANTS
from cflow.weights.model import RANDOM, REPAIRED, REWIRED, TRAINED, Card, Model

if TYPE_CHECKING:
    from tokenizers import Tokenizer

VERSION = 3  # the newest of .cflow, .vflow and checkpoints


def version_needed(model: Model, quants: Iterable[str]) -> int:
    """A file gets the lowest version that can hold it, so that older releases may open it."""
    if model.card.generation or model.spec.trained_context:
        return 3
    is_newer = needs_version_2(model.spec) or model.origin == REPAIRED
    return max([2 if is_newer else 1, *(QUANTS[name].file_version for name in quants)])


def describe(model: Model) -> dict[str, Any]:
    tokenizer = json.loads(model.tokenizer.to_str()) if model.tokenizer else None
    card = dataclasses.asdict(model.stored_card())
    if not card["generation"]:  # a reader of version 2 does not know the key
        del card["generation"]
    return describe_spec(model.spec) | {"tokenizer": tokenizer, "card": card}


def interpret(header: dict[str, Any]) -> tuple[ModelSpec, Tokenizer | None, Card]:
    spec = spec_from_json(header)
    card = Card(**header["card"] | {"eos_ids": tuple(header["card"]["eos_ids"])})
    check_choice("The weights' origin", card.origin, (RANDOM, TRAINED, REPAIRED, REWIRED))
    if card.start_id is not None:
        check_int("The start token", card.start_id, 0, spec.vocab_size - 1)
    stored = header["tokenizer"]
    return spec, parse_tokenizer(json.dumps(stored)) if stored else None, card


def parse_tokenizer(text: str) -> Tokenizer:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(text)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises Exception, or a panic, which is not one
        raise CflowError(f"The tokenizer is not valid: {error}. Get a fresh copy.") from None
    tokenizer.no_truncation()  # a saved limit would cut prompts short without a word
    tokenizer.no_padding()
    return tokenizer


def check_version(found: object, newest: int, what: str) -> None:
    version = check_int(f"The version of this {what}", found, 1)
    require(
        version <= newest,
        f"This {what} is in format version {version}, which is newer than the {newest} that this "
        "release reads. Upgrade cflow-lab.",
    )
