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
    # The meta device computes nothing, and shows what a GPU would be asked to do.
    if device_type in ("cuda", "meta") and _has_triton():
        return BackendType.CUDA
    return BackendType.CPU if device_type == "cpu" else BackendType.PYTORCH


@functools.cache
def _announce_default(backend: BackendType) -> None:
    logger.info("No backend was chosen; using %s, the best available.", backend.display_name)


def is_interpreted() -> bool:
    """Whether Triton runs its kernels in Python, on CPU tensors."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def _needs_no_gpu(backend: BackendType, device: torch.device) -> bool:
    return backend is BackendType.CUDA and (device.type == "meta" or is_interpreted())


def require_available(backend: BackendType) -> None:
    has_device = torch.cuda.is_available() or is_interpreted()
    if backend is BackendType.CUDA and not (has_device and _has_triton()):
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
    """Choose the back end of a model that tokenrail places itself."""
    return _best_for("cuda" if torch.cuda.is_available() else "cpu")


def choose_backend(requested: BackendType | None, device: torch.device) -> BackendType:
    """Check the requested back end against `device`, or choose the best for it."""
    if requested is None:
        backend = _best_for(device.type)
        _announce_default(backend)
        return backend
    if not _needs_no_gpu(requested, device):
        require_available(requested)
        _require_device(requested, device.type)
    return requested


@functools.cache
def kernels_for(requested: str | None, device: torch.device) -> ModuleType:
    """Import the module that serves `device`. It has the functions of `kernels.pytorch`."""
    backend = _best_for(device.type) if requested is None else BackendType(requested)
    choose_backend(backend, device)
    if backend is BackendType.CUDA:
        from tokenrail.kernels.cuda.checks import sampler_works

        backend = backend if sampler_works(device) else BackendType.PYTORCH
    return importlib.import_module(_MODULES[backend])
