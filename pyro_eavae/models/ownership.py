"""A module that owns every weight of its Pyro program.

Pyro keeps parameters in one global store, by name. There, a second model would share the first one's, and a saved
run would lack them. So weights live in the module, and the store only borrows them, under a name unique to it.
"""

import functools
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

_ABANDONED: list[str] = []


class OwnsItsWeights(nn.Module):
    """In a subclass's `model` and `guide`, `pyro.param` and `pyro.module` add to this module's own weights."""

    def __init__(self) -> None:
        super().__init__()
        self.adopted = nn.ParameterDict()
        self.adopted_constraints: dict[str, constraints.Constraint] = {}
        self._take_store_name()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("model", "guide"):
            method = getattr(cls, name, None)
            if method is not None and not hasattr(method, "lends_weights"):
                setattr(cls, name, _lending_weights(method))

    def _take_store_name(self) -> None:
        self.store_name = f"eavae-{uuid.uuid4().hex[:12]}"
        weakref.finalize(self, _ABANDONED.append, self.store_name)
        store = pyro.get_param_store()
        while _ABANDONED:  # cleared here, since a finaliser may fire while the store is being read
            prefix = _ABANDONED.pop()
            for name in [name for name in store.keys() if name.startswith(prefix)]:  # noqa: SIM118
                del store[name]

    def __getstate__(self) -> dict[str, Any]:
        for weight in self.parameters():
            vars(weight).pop("unconstrained", None)  # the store's weak reference, which it sets again on each use
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_store_name()


@effectful(type="lend")
def _lend(module: OwnsItsWeights) -> None:
    """Without this, stock SVI would return a loss and train nothing. A handler that only asks questions skips it."""
    pyro.module(module.store_name, module)


def _lending_weights(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def program(self: OwnsItsWeights, *args: Any, **kwargs: Any) -> Any:
        _lend(self)
        with _Adopt(self):
            return method(self, *args, **kwargs)

    program.lends_weights = True  # type: ignore[attr-defined]
    return program


class _Adopt(Messenger):
    """Answers `pyro.param` from the module, and makes the weight on first use."""

    def __init__(self, module: OwnsItsWeights) -> None:
        super().__init__()
        self.module = module

    def _pyro_param(self, message: dict[str, Any]) -> None:
        name, *rest = message["args"]
        first = rest[0] if rest else message["kwargs"].get("init_tensor")
        key = f"param:{name.replace('.', ':')}"
        if name.startswith(self.module.store_name) or (first is None and key not in self.module.adopted):
            return
        if isinstance(first, nn.Parameter):  # from `pyro.module`
            if not any(first is weight for weight in self.module.parameters()):
                self.module.adopted[key] = first
            value: Tensor = first
        else:
            if key not in self.module.adopted:
                self._create(key, first() if callable(first) else first, message["kwargs"].get("constraint"))
            value = transform_to(self.module.adopted_constraints[key])(self.module.adopted[key])
        message.update(value=value, done=True, stop=True)

    def _create(self, key: str, first: Tensor, constraint: constraints.Constraint | None) -> None:
        self.module.adopted_constraints[key] = constraint = constraint or constraints.real
        with torch.no_grad():
            self.module.adopted[key] = nn.Parameter(transform_to(constraint).inv(first).clone())
