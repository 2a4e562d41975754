"""The engine's messages, reworded for the command line.

The engine speaks to Python: "Add storage='disk'." Here that becomes "Add --storage disk." The
flags are read from the command's own parser, so a new option needs no entry in this file.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from cflow_lab.cli.common import Arguments, flag_of
from cflow_lab.session.tile_size import spelt

# Remedies that no flag of the same name offers, and what does the same on the command line.
_PHRASES = {
    "use cflow.load_spec and cflow.random_model": "give the config.json as MODEL",
    "use cflow.load_spec": "give its config.json as MODEL",
    "cflow.save": "`cflow-lab convert`",
    "cflow.train": "`cflow-lab train`",
    "cflow.traffic": "`cflow-lab inspect`",
    "cflow.measure_machine()": "`cflow-lab machine --json`",
    ", unless it comes from cflow.expert_hits,": "",
    " All functions but train also take a list of strings: [text].": "",
    "template_options": "--template-option",
    "sweep needs a text:": "sweep needs --text:",
    "resume it, or choose another file": "resume it, or choose another --out",
    "load_sweep": "Python's cflow.load_sweep",
    "give the Engine a larger context": "give a larger --context",
    "Truncate the sequence, start a new one,": "Start again,",
}
_QUOTED = r"""(?<!\w)'[^']*'(?!\w)|"[^"]*"|`[^`]*`"""
_PATH = r"[^\s/\\]*[/\\]\S*"
_PYTHON_CALL = r"(?:cflow|machine|model)\.[a-z_]+\([^()]*\)"
_SETTING = r"""(?P<keyword>[a-z][a-z_]*)(?:=(?P<value>'[^']*'|"[^"]*"|[\w.+-]*\w)?)?"""
# A keyword such as `context` is a plain word too. It means the option only in these places.
_BEFORE_OPTION = re.compile(r"(?:^Each of|\b(?:[Ll]eave|Give|Add|Set|Lower|Raise|as|either)) $")
_AFTER_OPTION = re.compile(r" (?:must|appl(?:y|ies) only|(?:too|out)\.)|(?: and|, or| or) [a-z]+_")
_ARTICLE = re.compile(r"\b(?:[Tt]he|[Aa]n?|[Ii]ts|validation) $")
_AFTER_ANOTHER = re.compile(r"_[a-z]+(?:,|,? and|,? or) $")


def reworded(message: object, given: Arguments) -> str:
    """`message` with flags for keywords. What the user typed, paths and quotes stay as they are."""
    text = str(message)
    if os.path.isfile(text.partition(": ")[0]):  # noqa: PTH113 - pathlib raises on a long name
        return text  # it is about the contents of that file, whose keys are no flags
    names = re.findall(r"--([a-z-]+)", given.parser.format_usage())
    flags = {name.replace("-", "_"): f"--{name}" for name in names}
    typed = "|".join(map(re.escape, sorted(_typed(given), key=len, reverse=True)))
    parts = (  # at each place in the text, the first that matches counts
        rf"(?<![\w-])(?:{typed})(?![\w=])|{_QUOTED}|{_PATH}",
        rf"(?<!cflow\.)(?P<phrase>{'|'.join(map(re.escape, _PHRASES))})",
        f"(?P<call>{_PYTHON_CALL})",
        rf"(?<![\w.-]){_SETTING}(?![\w(-]|\.\w)",
    )
    return re.sub("|".join(parts), lambda match: _replacement(match, flags, "grid" in given), text)


def as_flags(options: Mapping[str, object]) -> str:
    """The flags that give an Engine these options."""
    return " ".join(f"{flag_of(name)} {spelt(value)}" for name, value in options.items())


def _typed(given: Arguments) -> Iterator[str]:
    """The user's own words. A message may quote a path whole, resolved, or by one of its parts."""
    yield from (str(Path.cwd()), os.path.expanduser("~"))  # noqa: PTH111
    values = [*vars(given).values(), *(values for _, values in getattr(given, "grid", ()))]
    for value in values:
        for word in value if isinstance(value, list) else [value]:
            if isinstance(word, str):
                yield from filter(str.strip, (word, *Path(word).parts, Path(word).stem))


def _replacement(match: re.Match[str], flags: Mapping[str, str], is_sweep: bool) -> str:
    if match["phrase"]:
        return _PHRASES[match["phrase"]]
    if match["call"]:
        return f"{match['call']} in Python"
    keyword, value = match["keyword"], (match["value"] or "").strip("'\"")
    if keyword not in flags:  # but a sweep takes any setting, as in storage=disk
        return f"{keyword}={value}" if is_sweep and value else match[0]
    if "=" in match[0]:
        return flags[keyword] if value in ("", "True") else f"{flags[keyword]} {value}"
    before, after = match.string[: match.start()], match.string[match.end() :]
    is_option = (
        "_" in keyword
        or _BEFORE_OPTION.search(before)
        or _AFTER_ANOTHER.search(before)
        or (_AFTER_OPTION.match(after) and not _ARTICLE.search(before))
    )
    return flags[keyword] if is_option else match[0]
