"""The tokenizer, the end tokens and the chat template in a Hugging Face folder."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from cflow.formats.description import parse_tokenizer
from cflow.formats.families.family import Config
from cflow.host.files import malformed, read_json, read_text
from cflow.weights.model import TRAINED, Card

TOKENIZER_FILE_PATTERNS = ["tokenizer.json", "chat_template.jinja"]


def text_from_folder(folder: Path, config: Config) -> tuple[Tokenizer | None, Card]:
    with malformed(folder, "model folder"):
        path = folder / "tokenizer.json"
        tokenizer = parse_tokenizer(read_text(path)) if path.exists() else None
        return tokenizer, _card(folder, config)


def _card(folder: Path, config: Config) -> Card:
    generation, settings = (
        read_json(path) if (path := folder / name).exists() else {}
        for name in ("generation_config.json", "tokenizer_config.json")
    )
    ends = [
        np.ravel(c["eos_token_id"])
        for c in (config, generation)
        if c.get("eos_token_id") is not None
    ]
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if (folder / "chat_template.jinja").exists():
        template = read_text(folder / "chat_template.jinja")
    special = {
        key: token["content"] if isinstance(token, dict) else token
        for key in ("bos_token", "eos_token")
        if (token := settings.get(key))
    }
    eos_ids = tuple(sorted({int(token) for tokens in ends for token in tokens}))
    return Card(TRAINED, eos_ids=eos_ids, chat_template=template, special_tokens=special)
