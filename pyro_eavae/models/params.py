"""Parameter registration: every weight of the Pyro program lives in the module.

Pyro keeps parameters in one global store, by name. There a second model would share the first one's, and a saved run
would lack them. So a user's `pyro.param` makes a weight of the module, and the store gets only references to the
module's weights, under a name that is unique to it.
"""

import functools
import uuid
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.nn import PyroModule
from pyro.nn.module import _Context
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

PARAM_PREFIX = "param:"  # starts the module's name for a weight that `pyro.param` made
STORE_PREFIX = "eavae-"  # starts the store's name for a model's weights
PYRO_SUFFIX = "_unconstrained"

_COLLECTED_MODELS: list[str] = []  # their names in the store


class RegisteredModule(nn.Module):
    """A module whose weights stock SVI trains, and no other model shares. See `registering`."""

    def __init__(self) -> None:
        super().__init__()
        self._take_store_name()

    def _take_store_name(self) -> None:
        self.store_name = STORE_PREFIX + uuid.uuid4().hex[:12]
        weakref.finalize(self, _COLLECTED_MODELS.append, self.store_name)
        collected = tuple(_COLLECTED_MODELS)  # cleared here, since a finaliser may fire while the store is being read
        del _COLLECTED_MODELS[: len(collected)]
        _remove_from_store(collected)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            _use_local_params(value)
        if name in vars(self).get("_modules", ()):  # the store would go on handing out the part that is replaced
            _remove_from_store((self.store_name,))
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        for weight in self.parameters():
            vars(weight).pop("unconstrained", None)  # the store's weak reference, which it sets again on each use
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_store_name()


def registering(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wrap a method of the program, so that `pyro.param` in it makes the module's own weights, on its device.

    `model` and `guide` also register all weights with Pyro, as `pyro.module` would. Without that, stock SVI would
    return a loss and train nothing.
    """

    @functools.wraps(method)
    def wrapped(self: RegisteredModule, *args: Any, **kwargs: Any) -> Any:
        if name in ("model", "guide"):
            _register_weights(self)
        weight = next(self.parameters())
        with LocalParams(self), nullcontext() if weight.is_cpu else weight.device:
            return method(self, *args, **kwargs)

    wrapped.is_registering = True  # type: ignore[attr-defined]
    return wrapped


@effectful(type="register_weights")
def _register_weights(module: RegisteredModule) -> None:
    """An effect, so that a handler which trains nothing can skip it."""
    for name, weight in module.named_parameters():
        if weight.requires_grad:
            pyro.param(f"{module.store_name}$$${name}", weight)  # as `pyro.module` names it
            weight.unconstrained = _PicklableReference(weight)  # type: ignore[attr-defined]


def _remove_from_store(prefixes: tuple[str, ...]) -> None:
    """Not by `del`, which fails on a weight that two models have registered."""
    store = pyro.get_param_store()
    if names := [name for name in list(store) if name.startswith(prefixes)]:
        state: dict[str, dict[str, Tensor]] = store.get_state()
        for name in names:
            del state["params"][name], state["constraints"][name]
        store.clear()
        store.set_state(state)


class LocalParams(Messenger):
    """Answers `pyro.param` from the module, and makes the weight on first use."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def _pyro_param(self, message: dict[str, Any]) -> None:
        name, *rest = message["args"]
        first = rest[0] if rest else message["kwargs"].get("init_tensor")
        key, existing = PARAM_PREFIX + name.replace(".", ":"), dict(self.module.named_parameters(recurse=False))
        if message["fn"] != pyro.get_param_store().get_param:  # a PyroModule, which reads its own weight
            message["stop"] = True
            return
        if name.startswith(STORE_PREFIX) or (first is None and key not in existing):
            return
        if isinstance(first, nn.Parameter):  # from `pyro.module`
            if not any(first is weight for weight in self.module.parameters()):
                self.module.register_parameter(key, first)
            weight, value = first, first
        else:
            weight = existing[key] if key in existing else self._create(key, first, message["kwargs"].get("constraint"))
            value = transform_to(self.module.param_constraints[key])(weight)  # type: ignore[index]
        value.unconstrained = _PicklableReference(weight)  # type: ignore[attr-defined]
        message.update(value=value, done=True, stop=True)

    @torch.no_grad()
    def _create(self, key: str, first: Any, constraint: constraints.Constraint | None) -> nn.Parameter:
        constraint = constraint or constraints.real
        vars(self.module).setdefault("param_constraints", {})[key] = constraint
        weight = nn.Parameter(transform_to(constraint).inv(first() if callable(first) else first).clone())
        self.module.register_parameter(key, weight)
        return weight


class _PicklableReference(weakref.ref):
    """In place of the plain weak reference that Pyro leaves on a weight, with which its module would not pickle."""

    def __reduce__(self) -> tuple[type, tuple]:
        return type(None), ()


def make_self_contained(part: nn.Module, *example: Tensor) -> None:
    """If a call of this part reaches a weight through Pyro's store, the part keeps that weight from now on."""
    _use_local_params(part)
    with pyro.get_param_store().scope() as stored, poutine.block():
        part(*example)
    if set(stored["params"].values()) - set(part.parameters()):
        part.register_forward_pre_hook(_enter_local_params)
        part.register_forward_hook(_exit_local_params, always_call=True)


def constrained_weights(part: nn.Module) -> dict[str, Tensor]:
    """The weights that train, by the names and in the units that its code gave to `pyro.param` or `PyroParam`."""
    found = {}
    for name, weight in part.named_parameters():
        if not weight.requires_grad:
            continue
        if constraint := vars(part).get("param_constraints", {}).get(name):
            found[name.removeprefix(PARAM_PREFIX)] = transform_to(constraint)(weight)
        elif name.endswith(PYRO_SUFFIX) and isinstance(part, PyroModule):
            found[name.removesuffix(PYRO_SUFFIX)] = attrgetter(name.removesuffix(PYRO_SUFFIX))(part)
        else:
            found[name] = weight
    return found


def weights_behind(results: list[Tensor]) -> list[Tensor]:
    """The leaves of their autograd graph."""
    waiting, visited, weights = [result.grad_fn for result in results], set(), []
    while waiting:
        if (step := waiting.pop()) is not None and step not in visited:
            visited.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
            if hasattr(step, "variable"):
                weights.append(step.variable)
    return weights


def _use_local_params(part: nn.Module) -> None:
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


def _enter_local_params(part: nn.Module, _inputs: Any) -> None:
    vars(part)["local_params"] = LocalParams(part).__enter__()


def _exit_local_params(part: nn.Module, _inputs: Any, _output: Any) -> None:
    vars(part).pop("local_params").__exit__(None, None, None)
