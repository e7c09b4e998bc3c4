"""Measurements beside the peers. Run from the checkout: python -m benchmarks.NAME."""
