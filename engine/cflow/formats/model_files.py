"""Which files of a folder or a repository make up the model that was asked for."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from cflow.errors import CflowError, first_few, require
from cflow.formats.gguf.shards import shard_names
from cflow.formats.hf.model import CONFIG, INDEX, SMALL_FILE_PATTERNS, WEIGHTS
from cflow.hub.ids import HubId

TOKENIZER = "tokenizer.json"
_OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt", "tokenizer.model")
# A whole word such as Q4_K_M, IQ2_XXS, UD-Q4_K_XL or BF16.
_QUANTISATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|MXFP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
_LISTED_CHARACTERS = 600


def is_gguf(name: str | Path) -> bool:
    return str(name).lower().endswith(".gguf")


def files_in_repository(wanted: HubId, names: Collection[str]) -> list[str]:
    """The shards of one GGUF model, or else config.json and the files that go with it.

    Shards of safetensors are left out, since only their index can say which they are.
    """
    inside = f"{wanted.path}/" if wanted.path else ""
    models = _gguf_models([name for name in names if name.startswith(inside)])
    if is_gguf(wanted.path):
        models = _gguf_models(names)
        # The hub tells upper case from lower, but people who type a name do not.
        alike = [name for name in names if name.lower() == wanted.path.lower()]
        found = [wanted.path] if wanted.path in names else alike
        problem = f"has no file {wanted.path!r}"
    elif wanted.tag:
        found = _tagged(models, wanted.tag)
        problem = f"has no GGUF file in {wanted.tag}"
    else:
        beside = [name.removeprefix(inside) for name in names if name.startswith(inside)]
        if CONFIG in beside and (_has_safetensors(beside) or not models):
            return [inside + name for name in _hugging_face_files(beside)]
        found = models
        problem = f"has no {inside}{CONFIG} and no GGUF file"
    if len(found) > 1:
        problem = f"has {len(found)} GGUF models" + (f" in {wanted.tag}" if wanted.tag else "")
    if len(found) != 1:
        raise CflowError(f"{wanted.repository!r} {problem}. {_choices(wanted, found or models)}")
    shards = shard_names(found[0])
    for shard in shards:
        require(shard in names, f"{wanted.repository!r} lacks {shard!r}, a shard of this model.")
    return shards


def gguf_in_folder(folder: Path) -> Path | None:
    """The folder's only GGUF model. None if it has none, or has safetensors to be read instead."""
    names = [path.name for path in folder.glob("*") if not path.is_dir()]
    if CONFIG in names and _has_safetensors(names):
        return None
    # Repositories keep a split model in a folder of its own, and so does a download from one.
    below = (path.relative_to(folder).as_posix() for path in folder.glob("*/*"))
    models = _gguf_models(names) or ([] if CONFIG in names else _gguf_models(list(below)))
    require(
        len(models) <= 1,
        f"{folder} holds {len(models)} GGUF models. Give the path of one: {_listed(models)}.",
    )
    return folder / models[0] if models else None


def _has_safetensors(names: Collection[str]) -> bool:
    return WEIGHTS in names or INDEX in names


def _hugging_face_files(names: Collection[str]) -> list[str]:
    patterns = [*SMALL_FILE_PATTERNS, WEIGHTS if WEIGHTS in names else INDEX]
    unused = {CONFIG, *(_OLDER_TOKENIZER_FILES if TOKENIZER in names else ())}
    candidates = sorted(name for name in names if "/" not in name and name not in unused)
    return [CONFIG, *(n for n in candidates if any(fnmatchcase(n, p) for p in patterns))]


def _gguf_models(names: Collection[str]) -> list[str]:
    """The first file of each GGUF model. A vision projector (mmproj) and an importance matrix
    (imatrix) are GGUF files too, but they are no language models."""

    def is_model(name: str) -> bool:
        own = PurePosixPath(name).name.lower()
        aside = "mmproj" in own or ("imatrix" in own and not _quantisation(name))
        return is_gguf(own) and not aside and not own.startswith(".")

    return sorted({shard_names(name)[0] for name in names if is_model(name)})


def _quantisation(name: str) -> str:
    """The last quantisation in a file's name: model-f16.Q4_K_M.gguf was made from a file in F16."""
    return str(["", *_QUANTISATION.findall(name.upper())][-1])


def _tagged(models: list[str], tag: str) -> list[str]:
    """The models that have a tag. A tag is a whole quantisation, or a file's name. Q4_K_XL may
    stand for UD-Q4_K_XL."""
    tag = tag.upper()
    exact = [m for m in models if tag in (_quantisation(m), PurePosixPath(m).name.upper())]
    return exact or [model for model in models if _quantisation(model) == f"UD-{tag}"]


def _choices(wanted: HubId, models: list[str]) -> str:
    if not models:
        return "It has no GGUF model at all." if wanted.tag or wanted.path else "Check its name."
    tags = set(map(_quantisation, models))
    tags_tell_apart = len(tags - {""}) == len(models)
    if tags_tell_apart and wanted.revision == "main" and not wanted.path:
        example = f"{wanted.repository}:{'Q4_K_M' if 'Q4_K_M' in tags else min(tags)}"
        return f"Choose one, as in {example!r}, from {_listed(sorted(tags))}."
    page = "" if wanted.revision == "main" else f"blob/{wanted.revision}/"
    example = f"{wanted.repository}/{page}{models[0]}"
    return f"Choose one, as in {example!r}, from {_listed(models)}."


def _listed(choices: list[str]) -> str:
    fitting = _LISTED_CHARACTERS // (2 + max(map(len, choices), default=0))
    return first_few(choices, max(1, fitting))
