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
from pyro.poutine.runtime import effectful
from torch import Tensor, nn

from pyro_eavae.devices import new_tensors_beside
from pyro_eavae.models.adoption import LENT, Adopt, Unsaved, keep_stores_apart

_ABANDONED: list[str] = []


class OwnsItsWeights(nn.Module):
    """In a subclass's methods, `pyro.param` and `pyro.module` add to this module's own weights."""

    pieces: tuple[str, ...] = ()  # the methods that `model` and `guide` are made of, and that are also called alone

    def __init__(self) -> None:
        super().__init__()
        self._take_store_name()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        (ours,) = (base for base in cls.__mro__ if OwnsItsWeights in base.__bases__)
        overridden = [name for name in cls.pieces if getattr(cls, name) is not getattr(ours, name)]
        for name in ("model", "guide", *overridden):
            if not hasattr(method := getattr(cls, name), "owns_weights"):
                setattr(cls, name, _owning_weights(method, lends=name not in overridden))

    def _take_store_name(self) -> None:
        self.store_name = LENT + uuid.uuid4().hex[:12]
        weakref.finalize(self, _ABANDONED.append, self.store_name)
        abandoned = tuple(_ABANDONED)  # cleared here, since a finaliser may fire while the store is being read
        del _ABANDONED[: len(abandoned)]
        _take_back([name for name in list(pyro.get_param_store()) if name.startswith(abandoned)])

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            keep_stores_apart(value)
        if name in vars(self).get("_modules", ()):  # the store would go on lending the part that is replaced
            _take_back([key for key in list(pyro.get_param_store()) if key.startswith(self.store_name)])
        super().__setattr__(name, value)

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
    for name, weight in module.named_parameters():
        if weight.requires_grad:
            pyro.param(f"{module.store_name}$$${name}", weight)  # as `pyro.module` names it
            weight.unconstrained = Unsaved(weight)  # type: ignore[attr-defined]


def _take_back(names: list[str]) -> None:
    """Not by `del`, which fails on a weight that two models have lent."""
    if names:
        store = pyro.get_param_store()
        state: dict[str, dict[str, Tensor]] = store.get_state()
        for name in names:
            del state["params"][name], state["constraints"][name]
        store.clear()
        store.set_state(state)


def _owning_weights(method: Callable[..., Any], lends: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def owning(self: OwnsItsWeights, *args: Any, **kwargs: Any) -> Any:
        if lends:
            _lend(self)
        with Adopt(self), new_tensors_beside(next(self.parameters())):
            return method(self, *args, **kwargs)

    owning.owns_weights = True  # type: ignore[attr-defined]
    return owning
