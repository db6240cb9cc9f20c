"""The variants, each a way to run an op, and the devices that they are for. It runs nothing.

Every module under `kernels` is imported, so a variant's file is all that it takes to register it.
"""

import importlib
import pkgutil

from mlx_kiln.codegen import kernels

for _module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
    importlib.import_module(_module.name)
