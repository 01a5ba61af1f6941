"""Errors and warnings whose text is meant for the user."""

import warnings


class EavaeError(Exception):
    """Something went wrong that the user can put right. The message says how."""


class UsageError(EavaeError, ValueError):
    """A wrong name or value in a call."""


class EavaeWarning(UserWarning):
    """The work goes on, but the user should know."""


def warn(message: str) -> None:
    warnings.warn(message, EavaeWarning, stacklevel=3)
