"""The JSON that every file of ours carries: the spec, the graph, the tokenizer and the card."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from cflow.errors import CflowError, check_choice, check_int, require
from cflow.fields import check_fields, from_json
from cflow.model.spec import ModelSpec
from cflow.weights.model import RANDOM, REPAIRED, REWIRED, TRAINED, Card, Model

if TYPE_CHECKING:
    from tokenizers import Tokenizer

VERSION = 3  # of the .cflow, .vflow and checkpoints that we write


def describe(model: Model) -> dict[str, Any]:
    card = dataclasses.asdict(model.stored_card())
    return model.spec.to_json() | {"tokenizer": tokenizer_json(model), "card": card}


def tokenizer_json(model: Model) -> Any:
    return json.loads(model.tokenizer.to_str()) if model.tokenizer else None


def interpret(header: dict[str, Any]) -> tuple[ModelSpec, Tokenizer | None, Card]:
    spec = ModelSpec.from_json(header)
    card = from_json(Card, header["card"], "The card")
    check_fields(card, "the card")
    check_choice("The weights' origin", card.origin, (RANDOM, TRAINED, REPAIRED, REWIRED))
    for name in ("special_tokens", "training", "generation"):
        require(isinstance(getattr(card, name), dict), f"The card's {name} must be an object.")
    for token in card.eos_ids:
        check_int("An end token", token, -1)  # some configs write -1 for none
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
