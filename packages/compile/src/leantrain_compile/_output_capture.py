"""Let compiled blocks feed transformers' collector of router logits, attentions and the like.

Its hooks read a context variable, which Dynamo cannot trace: inside a checkpoint, the whole block would run
eagerly. transformers has a plain variable for that, but sets it only when the whole model is compiled.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from ._compat import is_in_backward


class OutputCapture:
    def __init__(self, block: nn.Module) -> None:
        self._opens_its_own = any(hasattr(part, "_can_record_outputs") for part in block.modules())
        self._last_shape: dict[str, Any] | None = None

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` with the collector in the variable that Dynamo can trace."""
        variable: Any = getattr(
            sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None
        )
        if variable is None or self._opens_its_own or getattr(variable, "compiling", True):
            return function(*args)
        collector = variable.get()
        # A checkpoint's second pass has no collector, but has to meet the graph of the first.
        if collector is not self._last_shape and not is_in_backward():
            self._last_shape = _emptied(collector)
        # Lists that grew from block to block would recompile each.
        own = self._last_shape and _emptied(self._last_shape)
        if own and collector and "hidden_states" in own:
            # The hook for hidden states goes by their number.
            own["hidden_states"] = collector["hidden_states"]
        variable.global_var = own
        variable.compiling = True
        try:
            result = function(*args)
        finally:
            variable.global_var = None
            variable.compiling = False
        if collector and own:
            for key, values in collector.items():
                if isinstance(values, list) and own[key] is not values:
                    values.extend(own[key])
        return result


def _emptied(collector: dict[str, Any] | None) -> dict[str, Any] | None:
    return None if collector is None else {k: [] if isinstance(v, list) else v for k, v in collector.items()}
