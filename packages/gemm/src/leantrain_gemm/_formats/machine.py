"""Name the *machine* that a result holds for: its device, its libraries and its threads."""

import functools
from typing import NamedTuple


class Machine(NamedTuple):
    device: str  # This is its type, a space, and its name.
    libraries: str  # These are pairs of the form name=version, separated by spaces.
    threads: int  # 0 on a GPU

    def keys(self) -> dict[str, str]:
        versions = dict(item.partition("=")[::2] for item in self.libraries.split())
        return {"device": self.device, **versions, "threads": str(self.threads)}

    def validators(self) -> dict[str, str]:
        """Return TunableOp's keys: on ROCm, the architecture and the BLAS libraries' versions."""
        return {key: value for key, value in self.keys().items() if key.isupper()}


def has_the_validators(stored: Machine, here: Machine) -> bool:
    """Tell whether a row names all that the number of a vendor's solution depends on here."""
    return here.validators().keys() <= stored.validators().keys()


@functools.lru_cache(256)
def difference(stored: Machine, here: Machine) -> str | None:
    """Say how two machines differ, or return None.

    A library that only one side has is no difference: it only adds or removes candidates.
    """
    theirs = stored.keys()
    ours = here.keys()
    differing = [key for key in ours if theirs.get(key, ours[key]) != ours[key]]
    return "; ".join(f"{key} is {theirs[key]} there, and {ours[key]} here" for key in differing) or None
