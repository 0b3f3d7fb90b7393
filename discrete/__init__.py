"""Layered digital dynamic networks: simulate, differentiate, train, and identify plants from data."""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, so `lddn --help` never imports JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
