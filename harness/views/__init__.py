"""Views of a model: they decide as it does, but have gradients that an attack can use.

Each watches the torch functions that the model calls, so none needs to know how the model is built.
"""
