"""Keep the weights of a user's Pyro code in that code's module, and out of Pyro's global store."""

import weakref
from operator import attrgetter
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.nn import PyroModule
from pyro.nn.module import _Context
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

ADOPTED = "param:"  # starts the name of a weight that `pyro.param` made
LENT = "eavae-"  # starts the name under which a model lends a weight to the store
PYRO_SUFFIX = "_unconstrained"


class Adopt(Messenger):
    """Answers `pyro.param` from the module, and makes the weight on first use."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def _pyro_param(self, message: dict[str, Any]) -> None:
        name, *rest = message["args"]
        first = rest[0] if rest else message["kwargs"].get("init_tensor")
        key, adopted = ADOPTED + name.replace(".", ":"), dict(self.module.named_parameters(recurse=False))
        if message["fn"] != pyro.get_param_store().get_param:  # a PyroModule, which reads its own weight
            message["stop"] = True
            return
        if name.startswith(LENT) or (first is None and key not in adopted):
            return
        if isinstance(first, nn.Parameter):  # from `pyro.module`
            if not any(first is weight for weight in self.module.parameters()):
                self.module.register_parameter(key, first)
            weight, value = first, first
        else:
            weight = adopted[key] if key in adopted else self._create(key, first, message["kwargs"].get("constraint"))
            value = transform_to(self.module.param_constraints[key])(weight)  # type: ignore[index]
        value.unconstrained = Unsaved(weight)  # type: ignore[attr-defined]
        message.update(value=value, done=True, stop=True)

    @torch.no_grad()
    def _create(self, key: str, first: Any, constraint: constraints.Constraint | None) -> nn.Parameter:
        constraint = constraint or constraints.real
        vars(self.module).setdefault("param_constraints", {})[key] = constraint
        weight = nn.Parameter(transform_to(constraint).inv(first() if callable(first) else first).clone())
        self.module.register_parameter(key, weight)
        return weight


class Unsaved(weakref.ref):
    """In place of the plain weak reference that Pyro leaves on a weight, with which its module would not pickle."""

    def __reduce__(self) -> tuple[type, tuple]:
        return type(None), ()


def make_self_contained(part: nn.Module, *example: Tensor) -> None:
    """If a call of this part reaches a weight through Pyro's store, the part keeps that weight from now on."""
    keep_stores_apart(part)
    with pyro.get_param_store().scope() as stored, poutine.block():
        part(*example)
    if set(stored["params"].values()) - set(part.parameters()):
        part.register_forward_pre_hook(_start_adopting)
        part.register_forward_hook(_stop_adopting, always_call=True)


def constrained_weights(part: nn.Module) -> dict[str, Tensor]:
    """The weights that train, by the names and in the units that its code gave to `pyro.param` or `PyroParam`."""
    found = {}
    for name, weight in part.named_parameters():
        if not weight.requires_grad:
            continue
        if constraint := vars(part).get("param_constraints", {}).get(name):
            found[name.removeprefix(ADOPTED)] = transform_to(constraint)(weight)
        elif name.endswith(PYRO_SUFFIX) and isinstance(part, PyroModule):
            found[name.removesuffix(PYRO_SUFFIX)] = attrgetter(name.removesuffix(PYRO_SUFFIX))(part)
        else:
            found[name] = weight
    return found


def keep_stores_apart(part: nn.Module) -> None:
    """A `PyroModule` takes any weight that the store has under its name, and so would share another model's."""
    for module in part.modules():
        if isinstance(module, PyroModule):
            module._pyro_context.__class__ = _WithLocalWeights


class _WithLocalWeights(_Context):
    """What a `PyroModule` enters for the length of a call. Pyro's setting, left on for good, breaks `SVI.step`."""

    param_state: dict[str, Any] = {"params": {}, "constraints": {}}

    def __enter__(self) -> None:
        super().__enter__()
        if self.active == 1:
            self.setting = pyro.settings.get("module_local_params")
            pyro.settings.set(module_local_params=True)

    def __exit__(self, *failure: Any) -> None:
        if self.active == 1:
            pyro.settings.set(module_local_params=self.setting)
        super().__exit__(*failure)


def _start_adopting(part: nn.Module, _inputs: Any) -> None:
    vars(part)["adopting"] = Adopt(part).__enter__()


def _stop_adopting(part: nn.Module, _inputs: Any, _output: Any) -> None:
    vars(part).pop("adopting").__exit__(None, None, None)
