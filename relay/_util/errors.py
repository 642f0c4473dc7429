"""The base classes of Relay's exceptions."""


class RelayError(Exception):
    """The base class of `LogError`, `ReplayError` and `BudgetExceeded`, and of all Relay's errors.

    An invalid argument raises a plain `TypeError` or `ValueError` instead.
    """
