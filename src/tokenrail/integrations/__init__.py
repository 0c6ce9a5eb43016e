"""tokenrail inside other libraries: `transformers`, `trl` and `ray`.

vLLM and SGLang find their plugins here by entry points.
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("transformers", "trl", "ray"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
