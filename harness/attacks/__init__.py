"""Attacks propose points; the judge decides. They see a model only through an `Engine`."""
