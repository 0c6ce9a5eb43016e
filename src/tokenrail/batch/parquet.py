"""Parquet files, which need pyarrow."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenrail.errors import ConfigError


def parquet() -> Any:
    """The module `pyarrow.parquet`."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise ConfigError(
            "Parquet files need pyarrow. Install it with: pip install 'tokenrail[parquet]'"
        ) from None
    return pyarrow.parquet


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    for batch in parquet().ParquetFile(path).iter_batches(1024):
        yield from batch.to_pylist()
