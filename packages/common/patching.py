"""Replace an attribute for a while, where torch offers no setting for what is needed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give a module, a class or an instance another attribute, and then put back what it had of its own."""
    missing = object()
    own = vars(owner).get(name, missing)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if own is not missing:
            setattr(owner, name, own)
        elif name in vars(owner):
            delattr(owner, name)
