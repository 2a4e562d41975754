"""A conversation as text, by the model's Jinja template, with all that transformers offers one."""

import datetime
import functools
import json
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cflow.text.channels import CHANNEL, with_channels_apart


def render(template: str, messages: list[dict[str, str]], variables: dict[str, Any]) -> str:
    """The text up to where the model's reply begins."""
    # A template asks whether a key is there, and `tools is none`. So absence has these two forms.
    messages = [{key: value for key, value in m.items() if value is not None} for m in messages]
    if CHANNEL in template:
        messages = [with_channels_apart(message) for message in messages]
    usual = {"tools": None, "documents": None, "add_generation_prompt": True}
    return _compiled(template).render(usual | variables, messages=messages)


@functools.lru_cache(maxsize=4)
def _compiled(template: str) -> Template:
    """The compiled template. It comes from a file, so it runs in Jinja's sandbox."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_now)
    return sandbox.from_string(template)


class _GenerationTag(Extension):
    """The tag {% generation %}, which marks the model's own words for training. It changes no
    text."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """The filter `tojson`. Jinja's own filter is for web pages: it sorts the keys, and escapes <
    and é."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _now(format: str) -> str:
    return datetime.datetime.now().strftime(format)
