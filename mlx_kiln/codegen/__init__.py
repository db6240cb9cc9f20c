"""The variants: each a way to run an op, as kernel text or as MLX's own ops. It runs nothing.

Every module in here is imported, so a variant's file is all that it takes to register it.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
