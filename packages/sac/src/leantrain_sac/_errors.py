"""Define the error of a budget that cannot be met."""


class BudgetError(ValueError, RuntimeError):
    """The budget is too small. `smallest` is the least one that works, in bytes."""

    def __init__(self, message: str, smallest: int = 0) -> None:
        super().__init__(message)
        self.smallest = smallest
