"""Keep a module's old name importable, since a pickle names the module in which a class then stood."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec


def alias(old_module: str, *named: Callable[..., object], **renamed: object) -> None:
    """Offer classes or functions under a path inside the package that links to this file."""
    path = f"{__name__.rsplit('.', 2)[0]}.{old_module}"
    module = sys.modules.setdefault(path, module_from_spec(ModuleSpec(path, None)))
    vars(module).update({each.__name__: each for each in named}, **renamed)
