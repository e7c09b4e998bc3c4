"""Labelled images: checked, hashed by content, and read a block at a time."""

from harness.data.arrays import Data, as_data, as_pixels, as_unit_range
from harness.data.sources import data_of, load_data

__all__ = ["Data", "as_data", "as_pixels", "as_unit_range", "data_of", "load_data"]
