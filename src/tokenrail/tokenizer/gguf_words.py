"""How a byte-level vocabulary cuts text into words, by the name that a GGUF file has for that."""

from typing import NamedTuple

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_NOT_A_BREAK = " ?[^(\\s|.,!?…。，、।۔،)]+"


def _like_gpt4(
    digits: str, letters: str = r"\p{L}", suffix: str = _SUFFIX, breaks: str = r"[\r\n]*"
) -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+{breaks}"
    return "|".join(filter(None, [suffix, f"{_LEAD}[{letters}]+", digits, others, _SPACES]))


def _like_deepseek_v3(breaks: str) -> str:
    words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    return rf"{words}| ?[\p{{P}}\p{{S}}]+{breaks}|\s+(?!\S)|\s+"


def _like_gpt4o(digits: str, suffix: str, breaks: str = r"[\r\n/]*") -> str:
    """A pattern in which a capital begins a word."""
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}"]
    return "|".join([*words, digits, rf" ?[^\s\p{{L}}\p{{N}}]+{breaks}", _SPACES])


class Words(NamedTuple):
    # Each cuts the pieces of the one before.
    patterns: tuple[str, ...]
    # Whether a word that is a token is taken whole, without merging.
    prefers_whole: bool = False
    # Unless the file says.
    adds_bos: bool = False


_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais exaone4 trillion granite-docling mellum gigachat a.x-4.0": Words(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Words((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2 midm-2.0": Words(
        (_like_gpt4(_THREE_DIGITS),), prefers_whole=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Words((_like_gpt4(_THREE_DIGITS),)),
    "glm4 glm5": Words((_like_gpt4(_THREE_DIGITS),), prefers_whole=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez solar-open": Words((_like_gpt4(_DIGIT),)),
    "kormo grok-2 domyn-edge": Words((_like_gpt4(_DIGIT),)),
    "bailingmoe bailingmoe2 llada-moe": Words((_like_gpt4(_DIGIT),)),
    "seed-coder": Words((_like_gpt4(_DIGIT, breaks=""),)),
    "ufakzeka": Words((_like_gpt4(_DIGIT, suffix=""),)),
    "laguna": Words((r"[^\n]+|\n+", _like_gpt4(_DIGIT))),
    "minicpm5": Words((_THREE_DIGITS, _like_gpt4(r"\p{N}+")), prefers_whole=True),
    "qwen35": Words((_like_gpt4(_DIGIT, r"\p{L}\p{M}"),)),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": Words((_like_gpt4o(_THREE_DIGITS, f"{_SUFFIX}?"),)),
    "tiny_aya cohere2moe": Words(
        (r"\d{1,3}(?=(?:\d{3})*\b)", _like_gpt4o(_THREE_DIGITS, f"{_SUFFIX}?"))
    ),
    "kimi-k2": Words((r"\p{Han}+", _like_gpt4o(_THREE_DIGITS, f"{_SUFFIX}?", breaks=r"[\r\n]*"))),
    "tekken pixtral": Words((_like_gpt4o(_DIGIT, ""),), prefers_whole=True, adds_bos=True),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": Words(
        (_THREE_DIGITS, _CJK, _like_deepseek_v3(r"[\r\n]*|\s*[\r\n]+"))
    ),
    "spark2_5": Words((_THREE_DIGITS, _CJK, _like_deepseek_v3(r"|[\r\n]"), _DIGIT)),
    "deepseek-llm": Words(
        (
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
            r"\s?[!-/:-~！-／：-～‘-‟\x{3000}-。]+",
            r"\s+\z",
            "[\u0800-\u9fa5\uac00-\ud7ff]+",
            r"\p{N}+",
        )
    ),
    "poro-chat bloom gpt3-finnish": Words((_NOT_A_BREAK,)),
    "viking": Words((_NOT_A_BREAK, _DIGIT)),
    "deepseek-coder": Words(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "falcon": Words((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": Words((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
WORDS = {name: words for names, words in _BY_NAMES.items() for name in names.split()}
