"""Parquet files, read and written a block of rows at a time."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from tiltlm_engine.base.errors import TiltError

BLOCK = 1024  # rows


def arrow() -> Any:
    try:
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise TiltError("Parquet needs pyarrow; install tiltlm with its `parquet` extra") from None
    return pyarrow


def opened(raw: IO[bytes]) -> Any:
    if not raw.seekable():
        raise TiltError("Parquet cannot be read from a pipe")
    pyarrow = arrow()
    try:
        return pyarrow.parquet.ParquetFile(raw)
    except pyarrow.ArrowException as error:
        raise TiltError(f"this is no whole Parquet file ({error})") from None


def rows(table: Any) -> Iterator[list[Any]]:
    try:
        for block in table.iter_batches(BLOCK):
            yield from map(list, zip(*(column.to_pylist() for column in block.columns), strict=True))
    except (arrow().ArrowException, ValueError) as error:
        raise TiltError(f"its rows cannot be read ({error})") from None


def write(path: Path, types: Mapping[str, Any], given: Iterable[list[Any]]) -> None:
    """A type is Arrow's, or its name."""
    pyarrow, left = arrow(), iter(given)
    schema = pyarrow.schema(types.items())
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while block := list(itertools.islice(left, BLOCK)):
            writer.write_table(pyarrow.table(list(map(list, zip(*block, strict=True))), schema=schema))
