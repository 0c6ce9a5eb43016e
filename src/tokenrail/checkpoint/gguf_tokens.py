"""What a GGUF file says of its special tokens and its chat templates."""

from typing import Any

from tokenrail.checkpoint.gguf_file import GgufFile

# A file names one stop token, and often not the one that ends a turn.
_STOP_NAMES = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<|endoftext|>", "<|end_of_text|>"),
    *("<｜end▁of▁sentence｜>", "<|flush|>", "<|calls|>", "</s>", "<EOT>", "_<EOT>"),
    *("[EOT]", "[EOS]", "<end_of_utterance>", "[e~[", "<|ifm|im_end|>"),
}
_CONTROL = 3


def setting(file: GgufFile, key: str, kind: Any, *default: Any) -> Any:
    return file.get(f"tokenizer.ggml.{key}", kind, *default)


def named_id(file: GgufFile, role: str) -> int | None:
    """The id of the token with a role such as "eos", if the file has one."""
    usual = {"unknown": 0, "bos": 1, "eos": 2} if setting(file, "model", str, "") == "llama" else {}
    token = setting(file, f"{role}_token_id", int, usual.get(role, -1))
    return token if 0 <= token < len(setting(file, "tokens", list, ())) else None


def stop_ids(file: GgufFile) -> list[int]:
    tokens = setting(file, "tokens", list, ())
    found = {name: token for token, name in enumerate(tokens) if name in _STOP_NAMES}
    if found.keys() & {"<|return|>", "<|flush|>"}:
        # In gpt-oss and Solar it ends a message, of which a turn has several.
        found.pop("<|end|>", None)
    kinds = setting(file, "token_type", list, ())
    if "</s>" in found and kinds[found["</s>"] :][:1] != [_CONTROL]:
        # In Gemma and Qwen it is a tag of HTML.
        del found["</s>"]
    named = [named_id(file, role) for role in ("eos", "eot", "eom")]
    return list(dict.fromkeys(each for each in (*named, *found.values()) if each is not None))


def chat_templates(file: GgufFile) -> dict[str, str]:
    """The file's chat templates, by name."""
    key = "tokenizer.chat_template"
    return {
        name.removeprefix(key)[1:] or "default": file.get(name, str)
        for name in file.settings
        if name == key or name.startswith(f"{key}.")
    }
