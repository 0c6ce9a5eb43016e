"""Find a model's GGUF files, and read their settings and their list of tensors."""

import contextlib
import difflib
import functools
import logging
import os
import re
import struct
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenrail.checkpoint import hub
from tokenrail.errors import ConfigError

logger = logging.getLogger("tokenrail")

_ON_THE_HUB = re.compile(r"([\w.-]+/[\w.-]+):([\w./-]+)")
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_REQUIRED = object()
# Ollama keeps the towers for images and sound in the same file.
_NOT_OF_TEXT = ("v.", "a.", "mm.")
# A plugin's class is given a name, and opens the file again while the loader still holds it.
_open_files: "weakref.WeakValueDictionary[tuple, GgufFile]" = weakref.WeakValueDictionary()


class TensorPlace(NamedTuple):
    """Where one tensor lies in a GGUF file."""

    path: Path
    offset: int
    size: int
    kind: str
    # As torch has it, with the rows first.
    shape: tuple[int, ...]


class GgufFile:
    """A GGUF file's settings, and where its tensors lie. It may be the first of several parts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings, self.tensors = _read(path)
        if self.settings.get("split.no"):
            raise ConfigError(f"{path} is a later part of a model. Give its first part.")
        if self.get("split.count", int, 1) > 1:
            for name in _parts_of(path.name)[1:]:
                self.tensors |= _read(path.with_name(name))[1]
            if len(self.tensors) != self.get("split.tensors.count", int, len(self.tensors)):
                raise ConfigError(
                    f"{path} is one of several parts. Put them all in one folder, under the names "
                    "that they came with."
                )
        self.architecture = self.get("general.architecture", str)
        if self.settings.get("general.type") == "adapter" or "adapter.type" in self.settings:
            raise ConfigError(
                f"{path} is a LoRA adapter, and has no model of its own. Merge it into its base "
                "with llama-export-lora, or give the PEFT folder that it was converted from."
            )
        if self.architecture != "clip":
            others = [name for name in self.tensors if name.startswith(_NOT_OF_TEXT)]
            for name in others:
                del self.tensors[name]

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """The setting, which must be an instance of `kind`."""
        if key not in self.settings and default is not _REQUIRED:
            return default
        if not isinstance(self.settings.get(key), kind):
            raise self.corrupt(f"its setting {key} is missing or of the wrong type")
        return self.settings[key]

    def corrupt(self, cause: str) -> ConfigError:
        return _corrupt(self.path, cause)


def open_gguf(name: str | os.PathLike[str], access: hub.Access) -> GgufFile | None:
    """The GGUF file of a path, of a folder with no other model, or of `repo:QUANT`. Else None."""
    name, path = os.fspath(name), Path(name)
    if not os.path.exists(name) and (match := _ON_THE_HUB.fullmatch(name)):  # noqa: PTH110
        path = _from_the_hub(match[1], match[2], access)
    elif os.path.isdir(name) and (only := _only_model_in(path)):  # noqa: PTH112
        path = only
    elif not os.path.isfile(name):  # noqa: PTH113
        if path.suffix.lower() == ".gguf" and not path.is_dir():
            raise ConfigError(
                f"There is no file {name}. Give the path of a GGUF file, or repo:QUANT for one on "
                "the hub."
            )
        return None
    status = path.stat()
    key = (path.absolute(), status.st_mtime_ns, status.st_size)
    _open_files[key] = file = _open_files.get(key) or GgufFile(path)
    return file


def may_have_projector(file: GgufFile, name: str) -> bool:
    """Whether the model `name` has a marker for images, and perhaps an `mmproj` file."""
    tokens = file.settings.get("tokenizer.ggml.tokens") or ()
    is_on_the_hub = not os.path.exists(name)  # noqa: PTH110
    has_file = is_on_the_hub or any(file.path.parent.glob("*mmproj*.gguf"))
    return has_file and any(marker in tokens for marker in ("<image>", "<start_of_image>"))


def projector_of(file: GgufFile, name: str, access: hub.Access) -> GgufFile | None:
    """Find the `mmproj` file that belongs to the model `name`, beside it or in its repository.

    Of those that fit its hidden size, it is the one whose name is most like the model's.
    """
    repo = None if os.path.exists(name) else name.partition(":")[0]  # noqa: PTH110
    names = _projectors_among(each.name for each in file.path.parent.iterdir())
    with _reporting_hub_faults(name):
        if repo and not names:
            from huggingface_hub import list_repo_files

            names = _projectors_among(
                list_repo_files(repo, revision=access.revision, token=access.token)
            )
        names.sort(key=lambda each: -difflib.SequenceMatcher(None, each, file.path.name).ratio())
        for each in names:
            found = GgufFile(
                hub.download(repo, each, access) if repo else file.path.with_name(each)
            )
            width = file.settings.get(f"{file.architecture}.embedding_length")
            if found.settings.get("clip.vision.projection_dim") == width:
                logger.info("%s sees with %s.", name, each)
                return found
    return None


def _projectors_among(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if name.lower().endswith(".gguf") and "mmproj" in name)


@contextlib.contextmanager
def _reporting_hub_faults(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    failures: tuple[type[Exception], ...] = (*hub.transfer_errors(), errors.HFValidationError)
    try:
        yield
    except failures as error:
        raise ConfigError(
            f"Cannot get {name} from the hub: {' '.join(str(error).split())[:400]} Check "
            "the name and the network, or give a file's path."
        ) from error


def is_other_than_gguf(name: str) -> bool:
    """Whether it names a file that is not GGUF, by both its suffix and its first bytes."""
    try:
        with Path(name).open("rb") as file:
            return file.read(4) != b"GGUF" and not name.lower().endswith(".gguf")
    except (OSError, ValueError):
        return False


def _parts_of(name: str) -> list[str]:
    """The names of all the parts of a split model, from that of any."""
    if not (match := _PART.search(name)):
        return [name]
    stem, count = name[: match.start()], match[2]
    return [f"{stem}-{index + 1:05}-of-{count}.gguf" for index in range(int(count))]


def _models_among(names: Iterable[str]) -> list[str]:
    """Each model's first file. A projector for images is no model."""
    return sorted(
        name
        for name in names
        if name.lower().endswith(".gguf") and "mmproj" not in name and name == _parts_of(name)[0]
    )


def _only_model_in(folder: Path) -> Path | None:
    """None if the folder is a checkpoint of another kind, or has no GGUF file."""
    names = [each.name for each in folder.iterdir()]
    if any(name.endswith((".safetensors", ".bin", "tokenizer.json")) for name in names):
        return None
    if (models := _models_among(names))[1:]:
        raise ConfigError(f"{folder} has several GGUF files. Give one of: {', '.join(models)}.")
    return folder / models[0] if models else None


def _named(quant: str, models: list[str]) -> list[str]:
    """The files of that quantisation. Q4_K must not find Q4_K_M, nor F16 find BF16."""
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?![a-z0-9_])", re.IGNORECASE)
    return [quant] if quant in models else list(filter(pattern.search, models))


def _from_the_hub(repo: str, quant: str, access: hub.Access) -> Path:
    from huggingface_hub import list_repo_files

    folder = hub.snapshot(repo, access)
    cached = [each.relative_to(folder).as_posix() for each in folder.rglob("*")] if folder else []
    with _reporting_hub_faults(f"{repo}:{quant}"):
        if len(found := _named(quant, models := _models_among(cached))) != 1:
            commit = folder.name if folder else access.revision
            models = _models_among(list_repo_files(repo, revision=commit, token=access.token))
            found = _named(quant, models)
        if len(found) == 1:
            first, *_ = [hub.download(repo, name, access) for name in _parts_of(found[0])]
            return first
    if not models:
        raise ConfigError(
            f"{repo} has no GGUF file. Leave out ':{quant}', or give a repo that has."
        )
    raise ConfigError(
        f"{repo} has {'several GGUF files' if found else 'no GGUF file'} of {quant}. After the "
        f"colon, give one of: {', '.join(found or models)}."
    )


def _corrupt(path: Path, cause: str) -> ConfigError:
    return ConfigError(f"{path} is corrupt: {cause}. Download or convert it again.")


def _read(path: Path) -> tuple[dict[str, Any], dict[str, TensorPlace]]:
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start != b"GGUF":
            what = "a pointer of Git LFS" if start == b"vers" else "not a GGUF file"
            raise ConfigError(
                f"{path} is {what if start else 'empty'}. Give a whole GGUF file, or the folder of "
                "a checkpoint."
            )
        reader = _reader_class()(path)
        if reader.byte_order != "I":
            raise ConfigError(f"{path} is for the other byte order. Convert it for this machine.")
        settings = {name: field.contents() for name, field in reader.fields.items()}
    except ConfigError:
        raise
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
    except (EOFError, struct.error):
        raise _corrupt(path, f"it is cut off, after {path.stat().st_size:,} bytes") from None
    except Exception as error:
        if "GGMLQuantizationType" in str(error) or "version" in str(error):
            raise ConfigError(
                f"{path} has a version or a type of weights that is not supported: {error}. "
                "Upgrade the gguf package, or use another file."
            ) from None
        raise _corrupt(path, str(error)[:300]) from None
    _require_no_gaps(path, reader)
    return settings, {
        each.name: TensorPlace(
            path,
            each.data_offset,
            each.n_bytes,
            each.tensor_type.name,
            tuple(each.shape.tolist()[::-1]),
        )
        for each in reader.tensors
    }


def _require_no_gaps(path: Path, reader: Any) -> None:
    """Each tensor must start where the one before ends, or a wrong offset or type would pass."""
    expected, alignment = int(reader.data_offset), int(reader.alignment)
    for tensor in reader.tensors:
        if tensor.data_offset != expected:
            raise _corrupt(
                path,
                f"its tensor {tensor.name} is at byte {tensor.data_offset:,}, not {expected:,}",
            )
        expected += -(-int(tensor.n_bytes) // alignment) * alignment


@functools.cache
def _reader_class() -> Any:
    import gguf
    import numpy as np

    class Reader(gguf.GGUFReader):
        """The gguf package's reader, made to stop at the end and to read a vocabulary quickly."""

        def _get(self, offset: int, dtype: Any, count: Any = 1, override_order: Any = None) -> Any:
            if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
                raise EOFError
            return super()._get(offset, dtype, count, override_order)

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if raw_type != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
                return super()._get_field_parts(orig_offs, raw_type)
            data, end = self.data.data, orig_offs + 12
            code, count = struct.unpack_from("=IQ", data, orig_offs)
            kinds = [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType(code)]
            if number := self.gguf_scalar_to_np.get(kinds[1]):
                numbers = self._get(end, number, count)
                return 12 + numbers.nbytes, [numbers], [0], kinds
            if kinds[1] != gguf.GGUFValueType.STRING:
                return super()._get_field_parts(orig_offs, raw_type)
            texts, length_at = _Texts(), struct.Struct("=Q").unpack_from
            for _ in range(count):
                start, end = end + 8, end + 8 + length_at(data, end)[0]
                if end > len(data):
                    raise EOFError
                texts.append(str(data[start:end], "utf-8"))
            # As one part whose `tolist` gives them all, like an array of numbers.
            return end - orig_offs, [texts], [0], [kinds[0], gguf.GGUFValueType.UINT8]

    return Reader


class _Texts(list[str]):
    def tolist(self) -> list[str]:
        return self
