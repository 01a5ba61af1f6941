"""Nested named tuples of tensors, to and from the flat dictionary that a run stores."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, get_type_hints

from torch import Tensor

Part = TypeVar("Part")
_field_types: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def flattened(part: Any, prefix: str = "") -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, value in part._asdict().items():
        tensors |= {prefix + name: value} if isinstance(value, Tensor) else flattened(value, f"{prefix}{name}.")
    return tensors


def rebuilt(kind: type[Part], tensors: dict[str, Tensor], prefix: str = "") -> Part:
    fields = {
        name: tensors[prefix + name] if field is Tensor else rebuilt(field, tensors, f"{prefix}{name}.")
        for name, field in _field_types(kind).items()
    }
    return kind(**fields)
