"""Continuous-time Almeida networks: simulate, relax, judge, differentiate and train."""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, so `ctrnn --help` never imports JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
