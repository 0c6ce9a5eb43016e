"""Choose a kernel back end, and import it when it is first used."""

import functools
import importlib
import importlib.util
import logging
import os
from types import ModuleType

import torch

from tokenrail.errors import ConfigError
from tokenrail.types.backend import BackendType

logger = logging.getLogger("tokenrail")

_MODULES = {
    BackendType.CUDA: "tokenrail.kernels.cuda.sampler",
    BackendType.CPU: "tokenrail.kernels.cpu.sampler",
    BackendType.PYTORCH: "tokenrail.kernels.pytorch",
}


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _best_for(device_type: str) -> BackendType:
    if device_type == "cuda" and _has_triton():
        return BackendType.CUDA
    return BackendType.CPU if device_type == "cpu" else BackendType.PYTORCH


@functools.cache
def _announce_default(backend: BackendType) -> None:
    logger.info("No backend was chosen; using %s, the best available.", backend.display_name)


def require_available(backend: BackendType) -> None:
    if backend is BackendType.CUDA and not (torch.cuda.is_available() and _has_triton()):
        raise ConfigError(
            "backend 'cuda' needs a CUDA GPU, a CUDA build of torch and triton, and one of them "
            "is missing. Use backend='cpu', or leave it out to get the best available."
        )


def _require_device(backend: BackendType, device_type: str) -> None:
    if backend is not BackendType.PYTORCH and backend.value != device_type:
        raise ConfigError(
            f"backend {backend.value!r} cannot run on tensors on {device_type!r}. "
            f"Use backend={_best_for(device_type).value!r}, or move them."
        )


def default_backend() -> BackendType:
    """The back end of a model that tokenrail places itself."""
    return _best_for("cuda" if torch.cuda.is_available() else "cpu")


def choose_backend(requested: BackendType | None, device: torch.device) -> BackendType:
    """The back end for a model on `device`."""
    if requested is None:
        backend = _best_for(device.type)
        _announce_default(backend)
        return backend
    require_available(requested)
    _require_device(requested, device.type)
    return requested


@functools.cache
def kernels_for(requested: str | None, device: torch.device) -> ModuleType:
    """The module whose `sample`, `apply_bitmask` and `log_masses` serve tensors on `device`."""
    backend = _best_for(device.type) if requested is None else BackendType(requested)
    if not (backend is BackendType.CUDA and os.environ.get("TRITON_INTERPRET") == "1"):
        choose_backend(backend, device)
    return importlib.import_module(_MODULES[backend])
