"""Pre-tokenizers: how a text is cut into words before BPE joins the bytes within each word.

A GGUF file holds only a name for its way of cutting. The meanings here are llama.cpp's.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    """One pre-tokenizer."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges
    starts: bool = False  # a text gets a start token, unless the file says otherwise


_ENDINGS = "'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or sign that a word takes with it
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+|" + _SIGNS + r"|\s+(?!\S)"
_UNPUNCTUATED = r" ?[^(\s|.,!?…。，、।۔،)]+"


def _words(digits: str) -> tuple[str]:
    """GPT-4's pattern for words, with numbers cut as `digits` says."""
    return (rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}|{_SIGNS}[\r\n]*|{_SPACES}",)


def _cased_words(ending: str, digits: str) -> tuple[str]:
    """GPT-4o's pattern for words, which also cuts camelCase. llama.cpp knows the case of ASCII
    letters only."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return (rf"{words}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}",)


_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": Splitting(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting(
        (_DIGIT, _GPT2)
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting(
        _words(_THREE_DIGITS), whole_words=True, starts=True
    ),
    "smaug-bpe dbrx chatglm-bpe": Splitting(_words(_THREE_DIGITS)),
    "glm4 glm5": Splitting(_words(_THREE_DIGITS), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2": (
        Splitting(_words(_DIGIT))
    ),
    # As Qwen2's, but a combining mark, such as a Hindi vowel sign, stays with its letter.
    "qwen35": Splitting(
        (
            rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}|"
            r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES,
        )
    ),
    "seed-coder": Splitting((rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SIGNS}|{_SPACES}",)),
    "minicpm5": Splitting((_THREE_DIGITS, *_words(r"\p{N}+")), whole_words=True),
    "tekken pixtral": Splitting(_cased_words("", _DIGIT), whole_words=True, starts=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Splitting(
        _cased_words(f"(?:{_ENDINGS})?", _THREE_DIGITS)
    ),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"
            r" ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
    "bloom poro-chat gpt3-finnish": Splitting((_UNPUNCTUATED,)),
    "viking": Splitting((_UNPUNCTUATED, _DIGIT)),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
