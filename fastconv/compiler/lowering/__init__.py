"""The operations that layers translate to, each with its forward and backward pass. Every module here is imported."""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
