"""How a byte-level vocabulary cuts text into words, by the name that a GGUF file has for that."""

from typing import NamedTuple

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _like_gpt4(digits: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_SUFFIX, f"{_LEAD}[{letters}]+", digits, others, _SPACES])


def _like_gpt4o(digits: str, suffix: str) -> str:
    """A pattern in which a capital begins a word."""
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


class Words(NamedTuple):
    # Each cuts the pieces of the one before.
    patterns: tuple[str, ...]
    # Whether a word that is a token is taken whole, without merging.
    prefers_whole: bool = False
    # Unless the file says.
    adds_bos: bool = False


_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais exaone4 trillion granite-docling mellum": Words((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Words((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2": Words(
        (_like_gpt4(_THREE_DIGITS),), prefers_whole=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Words((_like_gpt4(_THREE_DIGITS),)),
    "glm4 glm5": Words((_like_gpt4(_THREE_DIGITS),), prefers_whole=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez solar-open": Words((_like_gpt4(_DIGIT),)),
    "qwen35": Words((_like_gpt4(_DIGIT, r"\p{L}\p{M}"),)),
    "gpt-4o llama4 minimax-m2": Words((_like_gpt4o(_THREE_DIGITS, f"{_SUFFIX}?"),)),
    "tekken pixtral": Words((_like_gpt4o(_DIGIT, ""),), prefers_whole=True, adds_bos=True),
    "deepseek-v3 hunyuan-dense": Words(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
    "deepseek-coder": Words(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "falcon": Words((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": Words((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
WORDS = {name: words for names, words in _BY_NAMES.items() for name in names.split()}
