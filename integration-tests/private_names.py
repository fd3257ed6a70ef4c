"""Find the private names of torch that a source file uses, and those that the installed torch lacks."""

import ast
import functools
import importlib
import re
from pathlib import Path

import torch

# One underscore in front, or a protocol of tensor subclasses that torch does not document.
PRIVATE = re.compile(r"\b(?:_[A-Za-z]\w*|__tensor_\w+)")


def words_in(tree):
    """The private words among its attributes, its imports of torch, and its strings that are names."""
    texts = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            texts.append(node.attr)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"\w[\w.:]*", str(node.value)):
            texts.append(str(node.value))
    return set(PRIVATE.findall(" ".join([*texts, *(path for _, path in _torch_imports(tree))])))


def own_words_in(tree):
    """The names that it defines: functions, classes, variables and attributes of `self`."""
    words = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            words.add(node.name)
        elif isinstance(node, ast.keyword):
            words.add(node.arg)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            words.add(ast.unparse(node).removeprefix("self."))
    return words


def paths_in(tree):
    """Its dotted paths from `torch` that have a private part, such as ``torch._dynamo.config.verbose``."""
    paths, outer = set(), _torch_imports(ast.Module([n for n in tree.body if not hasattr(n, "body")], []))
    for statement in tree.body:
        imported = dict([*outer, *_torch_imports(statement)])
        paths.update(imported.values())
        for node in ast.walk(statement):
            # As in getattr(owner, "name"), or a table of settings.
            pair = node.args if isinstance(node, ast.Call) else getattr(node, "elts", [])
            names = pair[1:2] and isinstance(pair[1], ast.Constant) and isinstance(pair[1].value, str)
            text = f"{ast.unparse(pair[0])}.{pair[1].value}" if names else ""
            text = ast.unparse(node) if isinstance(node, ast.Attribute) else text
            first, _, rest = text.partition(".")
            if first in imported and re.fullmatch(r"[\w.]+", rest):
                paths.add(f"{imported[first]}.{rest}")
    return set(filter(PRIVATE.search, paths))


def _torch_imports(tree):
    """Pairs of a local name and the path that it stands for."""
    pairs = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            pairs += [(alias.asname or alias.name, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            pairs += [(alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names]
    return [(name, path) for name, path in pairs if path.split(".")[0] == "torch"]


def lacking(tree, not_torchs):
    """A path must lead somewhere. A word whose owner is known only at run time must be in torch's source."""
    paths = paths_in(tree)
    words = words_in(tree) - not_torchs - set(PRIVATE.findall(" ".join(paths)))
    return {path for path in paths if not _exists(path)} | words - _words_of_torch()


def _exists(path):
    found, parts = torch, path.split(".")
    for end, part in enumerate(parts[1:], 2):
        try:
            found = (
                getattr(found, part)
                if hasattr(found, part)
                else importlib.import_module(".".join(parts[:end]))
            )
        except ImportError:
            return False
    return True


@functools.cache
def _words_of_torch():
    source = "".join(file.read_text("utf-8") for file in Path(torch.__file__).parent.rglob("*.py"))
    operators = " ".join(torch._C._dispatch_get_all_op_names())
    words = set(PRIVATE.findall(source + operators))
    return words | {f"{word}Backward" for word in words}  # autograd makes such a class for each function
