"""Rows from any source: a file, a saved or hub data set, or a generated task."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ....storage import UserError, first_line
from ....storage.buckets.transfers import local_copy
from ....storage.errors import is_full_disk
from ...config import Source
from ...core.text_files import detect_encoding
from .delimited_rows import IsKnown, delimited_rows
from .json_rows import json_rows
from .rows import Rows, numbered
from .shards import (
    DELIMITED_SUFFIXES,
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    is_pattern,
    is_saved_dataset,
    shards,
    suffix_of,
)
from .sheet_rows import sheet_rows
from .tasks import generate

_BATCH_ROWS = 64  # So many of the largest rows fit in one of Arrow's arrays.
_FORMATS = "JSONL, JSON, CSV, TSV, XLSX, Parquet or a `save_to_disk` folder"


def describe(source: Source) -> str:
    """Name a source for messages: by its path, its name on the hub, or its task."""
    return source.path or source.dataset or f"the task {source.task}"


def _python_rows(batch: pa.RecordBatch | pa.Table) -> list[dict[str, Any]]:
    """Convert Arrow rows to dicts.

    Text that was stored as bytes becomes text, and a float32 0.1 becomes 0.1 rather than 0.10000000149.
    """
    for index, field in enumerate(batch.schema):
        if field.type in (pa.float32(), pa.binary(), pa.large_binary()):
            with suppress(pa.ArrowInvalid):
                text = batch[index].cast(pa.large_string())
                batch = batch.set_column(
                    index, field.name, text.cast(pa.float64()) if field.type == pa.float32() else text
                )
    return batch.to_pylist()


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    try:
        for batch in pq.ParquetFile(path, pre_buffer=False).iter_batches(_BATCH_ROWS):
            yield from _python_rows(batch)
    except (OSError, pa.ArrowException) as error:
        raise UserError(
            f"Cannot read {path} as Parquet: {first_line(error)} Copy or write it again."
        ) from error


def _dataset_rows(source: Source, split: str) -> Iterator[dict[str, Any]]:
    import datasets

    split = source.split or split
    try:
        if source.path is None:
            data = datasets.load_dataset(source.dataset, source.subset, split=split, revision=source.revision)
        else:
            data = datasets.load_from_disk(str(local_copy(source.path)))
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        if is_full_disk(error):
            raise
        raise UserError(
            f"Cannot load the data set {describe(source)}: {' '.join(str(error).split())[:400]}\n"
            "Check its name, `subset` and `split`. For a local file or folder, check the path."
        ) from error
    if isinstance(data, dict):
        if split not in data:
            raise UserError(f"{describe(source)} has the splits {', '.join(data)}. Pick one with `split`.")
        data = data[split]
    for batch in data.with_format("arrow").iter(_BATCH_ROWS):
        yield from _python_rows(batch)


def guess_encoding(source: Source) -> str | None:
    """Return the detected encoding of a text file whose source names none, and otherwise None."""
    path = local_copy(source.path or "")
    is_text = suffix_of(path) in (*JSON_SUFFIXES, *DELIMITED_SUFFIXES) and path.is_file()
    return detect_encoding(path) if is_text and not source.encoding else None


def read_rows(source: Source, split: str, is_known: IsKnown) -> Rows:
    """Return the rows of a source, using the reader for its kind or its file's suffix.

    `is_known` tells a column's name from other text. It is used to find a header below title rows.
    """
    if source.task is not None:
        return numbered(generate(source.task, split, source.size))
    if source.path is None:
        return numbered(_dataset_rows(source, split))
    path = local_copy(source.path)
    if path.is_dir() and is_saved_dataset(path):
        return numbered(_dataset_rows(source, split))
    if path.is_dir() or is_pattern(path):
        return (
            (f"{file.name}, {place}", row)
            for file in shards(path, source.split or split)
            for place, row in _file_rows(file, source.encoding, is_known)
        )
    if not path.is_file():
        raise UserError(
            f"There is no file {path}. Check the path, which in a config file is relative to that file."
        )
    if source.split is not None:
        raise UserError(f"{path} is one file, and has no splits. Remove `split`.")
    return _file_rows(path, source.encoding, is_known)


def _file_rows(path: Path, encoding: str | None, is_known: IsKnown) -> Rows:
    suffix = suffix_of(path)
    if suffix in JSON_SUFFIXES:
        return json_rows(path, encoding)
    if suffix in DELIMITED_SUFFIXES:
        return delimited_rows(path, is_known, encoding)
    if suffix == ".xlsx":
        return sheet_rows(path, is_known)
    if suffix in PARQUET_SUFFIXES:
        return numbered(_parquet_rows(path))
    raise UserError(f"{path} is not of a known type. Give {_FORMATS}.")
