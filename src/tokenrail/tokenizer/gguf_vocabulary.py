"""The tokenizer of a GGUF file, built so that it gives the ids that llama.cpp does."""

import enum
import logging
from typing import Any

from tokenrail.checkpoint.gguf_file import GgufFile
from tokenrail.checkpoint.gguf_tokens import named_id, setting, stop_ids
from tokenrail.errors import ConfigError
from tokenrail.tokenizer.gguf_words import WORDS

logger = logging.getLogger("tokenrail")

_SPACE = "▁"
_UNSTRIPPED_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")


class _Type(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


def read_tokenizer(file: GgufFile) -> tuple[Any, dict[str, str]]:
    """A `tokenizers.Tokenizer`, and the tokens that a chat template knows by their roles."""
    import tokenizers

    model = setting(file, "model", str, "none")
    if model not in ("gpt2", "llama", "gemma4"):
        raise _unsupported(file, f"a tokenizer of the kind {model!r}")
    tokens = setting(file, "tokens", list)
    kinds = setting(file, "token_type", list, [_Type.NORMAL] * len(tokens))
    if len(kinds) < len(tokens):
        raise file.corrupt("it has fewer token types than tokens")
    # Tokens that fill a vocabulary up have no text.
    vocabulary = {
        name: token for token, name in enumerate(tokens) if name and kinds[token] != _Type.UNUSED
    }
    controls = set(stop_ids(file))
    controls |= {i for i in vocabulary.values() if kinds[i] in (_Type.CONTROL, _Type.UNKNOWN)}
    vocabulary |= {tokens[token]: token for token in controls}
    try:
        build = _byte_level if model == "gpt2" else _with_byte_fallback
        backend, adds_bos = build(file, vocabulary)
    except ConfigError:
        raise
    except Exception as error:
        raise file.corrupt(f"its vocabulary is inconsistent ({error})") from None
    is_phi3 = "phi3" in file.get("general.name", str, "").lower().replace("-", "")
    added = sorted(controls | {i for i in vocabulary.values() if kinds[i] == _Type.USER_DEFINED})
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                tokens[token],
                special=token in controls,
                normalized=False,
                rstrip=is_phi3 and tokens[token] not in _UNSTRIPPED_IN_PHI3,
            )
            for token in added
        ]
    )
    roles = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}
    ids = {role: named_id(file, key) for role, key in roles.items()}
    if ids["bos"] is not None and (
        setting(file, "add_bos_token", int, adds_bos) or model == "gemma4"
    ):
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            ["bos", "$A"], special_tokens=[{"id": "bos", "ids": [ids["bos"]], "tokens": ["bos"]}]
        )
    named = {f"{role}_token": tokens[token] for role, token in ids.items() if token is not None}
    return backend, {role: name for role, name in named.items() if name in vocabulary}


def _unsupported(file: GgufFile, what: str) -> ConfigError:
    return ConfigError(
        f"{file.path} has {what}, which is not supported. Give the model's own with tokenizer=."
    )


def _listed_merges(file: GgufFile, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in setting(file, "merges", list))
    return [
        (left, right)
        for left, _, right in pairs
        if left in vocabulary and right in vocabulary and left + right in vocabulary
    ]


def _scored_merges(file: GgufFile, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """BPE merges that act as SentencePiece does: the token with the highest score comes first."""
    scores = setting(file, "scores", list)
    return [
        (name[:cut], name[cut:])
        for name in sorted(vocabulary, key=lambda name: -scores[vocabulary[name]])
        for cut in range(len(name) - 1, 0, -1)
        if name[:cut] in vocabulary and name[cut:] in vocabulary
    ]


def _byte_level(file: GgufFile, vocabulary: dict[str, int]) -> tuple[Any, bool]:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    name = setting(file, "pre", str, None)
    if name is None:
        logger.warning(
            "%s does not say how to cut text into words, so its answers may be worse. Convert it "
            "again, or give the model's own tokenizer.",
            file.path,
        )
    if not (words := WORDS.get(name or "default")):
        raise _unsupported(file, f"the pre-tokenizer {name!r}")
    merges = _listed_merges(file, vocabulary)
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=words.prefers_whole))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, words.adds_bos


def _with_byte_fallback(file: GgufFile, vocabulary: dict[str, int]) -> tuple[Any, bool]:
    from tokenizers import Tokenizer, decoders, models, normalizers

    is_scored = setting(file, "model", str) == "llama"
    merges = (_scored_merges if is_scored else _listed_merges)(file, vocabulary)
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    before: list[Any] = [normalizers.Replace(" ", _SPACE)]
    after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if setting(file, "add_space_prefix", int, is_scored):
        before.append(normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return backend, True
