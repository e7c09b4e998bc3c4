"""Labelled images: checked, hashed by content, and read a block at a time."""

from harness.data.arrays import Data, as_data, as_labels, as_pixels, as_unit_range
from harness.data.files import read_arrays
from harness.data.named import NAMES
from harness.data.naming import IMAGE_KEYS, LABEL_KEYS, find_key
from harness.data.sources import data_of, load_data

__all__ = [
    "IMAGE_KEYS",
    "LABEL_KEYS",
    "NAMES",
    "Data",
    "as_data",
    "as_labels",
    "as_pixels",
    "as_unit_range",
    "data_of",
    "find_key",
    "load_data",
    "read_arrays",
]
