"""Keep a module's old name importable, since a pickle names the module in which a class then stood."""

import sys
from dataclasses import is_dataclass
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any


def alias(old_module: str, *objects: Any, **renamed: Any) -> None:
    """Offer the objects under a path inside the package that links to this file."""
    path = f"{__name__.rsplit('.', 2)[0]}.{old_module}"
    module = sys.modules.setdefault(path, module_from_spec(ModuleSpec(path, None)))
    vars(module).update({item.__name__: item for item in objects}, **renamed)
    # Data keeps its old name, by which `torch.load(weights_only=True)` finds it among allowed classes.
    for item in objects:
        if isinstance(item, type) and (is_dataclass(item) or issubclass(item, tuple)):
            item.__module__ = path
