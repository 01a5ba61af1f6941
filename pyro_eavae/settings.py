"""The base of every settings object."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from pyro_eavae.errors import UsageError


class Settings(BaseModel):
    """Frozen, validated values that round-trip through JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, **values: Any) -> Self:
        """Build from a user's values, where None means the default."""
        try:
            return cls(**given(values))
        except ValidationError as error:
            raise UsageError(first_complaint(error)) from None


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def first_complaint(error: ValidationError) -> str:
    """Pydantic's first complaint, as one line."""
    first = error.errors()[0]
    reason = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        return reason
    return f"{'.'.join(map(str, first['loc']))}: {reason} (got {first['input']!r:.60})."
