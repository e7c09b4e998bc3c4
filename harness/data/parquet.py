"""Pictures and labels in parquet files, as Hugging Face keeps them."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness.data.arrays import as_labels, check_size
from harness.data.listing import Listing
from harness.data.naming import IMAGE_KEYS, LABEL_KEYS, Unlabelled, find_key, key_with
from harness.data.pictures import Picture
from harness.errors import InputError

BATCH_ROWS = 256


def list_parquet(paths: list[Path]) -> Listing:
    """The shards of one split."""
    from pyarrow import parquet

    schema = parquet.read_schema(paths[0])
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    image_key = _only_column(features, "Image") or find_key(schema.names, IMAGE_KEYS)
    label_key = key_with(schema.names, LABEL_KEYS) or _only_column(features, "ClassLabel")
    if not label_key:
        raise Unlabelled(f"{paths[0]} has the columns {', '.join(schema.names)}, but none of {', '.join(LABEL_KEYS)}")
    check_size(sum(parquet.read_metadata(path).num_rows for path in paths), 1, 1)
    labels = [label for path in paths for label in parquet.ParquetFile(path).read([label_key])[0].to_pylist()]
    if all(label in (None, -1) for label in labels):
        raise Unlabelled(f"{paths[0]} has no labels")
    if None in labels:
        raise InputError(f"row {labels.index(None)} of {paths[0].parent} has no label")
    names = features.get(label_key, {}).get("names", [])
    if as_text := isinstance(labels[0], str):
        names, labels = (values.tolist() for values in np.unique(labels, return_inverse=True))

    def pictures(rows: list[int]) -> Iterator[Picture]:
        start = 0
        for path in paths:
            first = start
            for batch in parquet.ParquetFile(path).iter_batches(BATCH_ROWS, columns=[image_key]):
                for row in rows[bisect_left(rows, start) : bisect_left(rows, start + len(batch))]:
                    yield f"in row {row - first} of {path}", _content(batch[0][row - start].as_py(), path)
                start += len(batch)
                if start > rows[-1]:
                    return

    return Listing.of_pictures(as_labels(labels, len(labels)), pictures, names, labels_by_name=as_text)


def _only_column(features: dict[str, Any], kind: str) -> str | None:
    names = [name for name, feature in features.items() if isinstance(feature, dict) and feature.get("_type") == kind]
    return names[0] if len(names) == 1 else None


def _content(cell: object, path: Path) -> Path | bytes:
    content = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
    if not isinstance(content, bytes | str):
        raise InputError(f"the images in {path} are not encoded pictures; save arrays as an npz file")
    return content if isinstance(content, bytes) else path.parent / content
