"""Parameter registration: every weight of the Pyro program lives in the module.

Pyro keeps parameters in one global store, by name. There a second model would share the first one's, and a saved run
would lack them. So a user's `pyro.param` makes a weight of the module, and the store gets only references to the
module's weights, under a name that is unique to it.
"""

import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.nn import PyroModule
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from pyro_eavae.errors import UsageError

PARAM_PREFIX = "param:"  # starts the module's name for a weight that `pyro.param` made
STORE_PREFIX = "eavae-"  # starts the store's name for a model's weights

_PREFIXES: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()  # of living models, in the store
_LENT: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()  # what they have put there


@effectful(type="register_weights")
def register_weights(module: nn.Module) -> None:
    """Without this, stock SVI would train nothing. It is an effect, so that a handler that trains nothing skips it."""
    prefix = _PREFIXES.setdefault(module, STORE_PREFIX + uuid.uuid4().hex[:12])
    living = tuple(_PREFIXES.values())
    _remove_from_store([name for name in _LENT if not name.startswith(living)])
    weights = {f"{prefix}$$${name}": weight for name, weight in module.named_parameters() if weight.requires_grad}
    _LENT.update(weights)
    # Not `pyro.module`, which would hand SVI a copy of any weight that is not contiguous.
    pyro.get_param_store().set_state({"params": weights, "constraints": dict.fromkeys(weights, constraints.real)})
    for name, weight in weights.items():
        _announce(name, weight, name=name, constraint=constraints.real)


@effectful(type="param")
def _announce(_name: str, weight: Tensor, **_options: Any) -> Tensor:
    """The `pyro.param` statement from which SVI learns of a weight. Pyro's own leaves the weight unfit for pickle."""
    return _with_source(weight.detach(), weight)


def _with_source(value: Tensor, weight: Tensor) -> Tensor:
    value.unconstrained = weakref.ref(weight)  # type: ignore[attr-defined]
    return value


def refuse_loaded_store() -> None:
    """Loading Pyro's store changes no module, and the user would go on with weights that are not the loaded ones."""
    stored = pyro.get_param_store().named_parameters()
    if loaded := [name for name, value in stored if name.startswith(STORE_PREFIX) and _LENT.get(name) is not value]:
        _remove_from_store(loaded)
        raise UsageError(
            "Loading Pyro's parameter store does not restore a model of pyro_eavae, which holds its own weights. "
            "Save and load it with state_dict() and load_state_dict(), or as a run. In the store's file, each weight "
            "has its name in the state_dict after '$$$'."
        )


def _remove_from_store(names: list[str]) -> None:
    """Not by `del`, which fails on a weight that two models have registered."""
    store = pyro.get_param_store()
    if any(name in store for name in names):
        state = store.get_state()
        store.clear()
        store.set_state({kind: {k: v for k, v in state[kind].items() if k not in names} for kind in state})


@contextmanager
def empty_store() -> Iterator[None]:
    """Pyro's `scope`, which takes from each parameter the reference that an SVI step in progress still needs."""
    store = pyro.get_param_store()
    in_use = [weight for _, weight in store.named_parameters() if hasattr(weight, "unconstrained")]
    with store.scope():
        for weight in in_use:
            _with_source(weight, weight)
        yield


class LocalParams(Messenger):
    """Answers `pyro.param` from the module. If it `makes_weights`, it does so on their first use."""

    def __init__(self, module: nn.Module, makes_weights: bool = True) -> None:
        super().__init__()
        self.module, self.makes_weights = module, makes_weights

    def _pyro_param(self, message: dict[str, Any]) -> None:
        name, *rest = message["args"]
        if name.startswith(STORE_PREFIX):
            return
        first = rest[0] if rest else message["kwargs"].get("init_tensor")
        key, existing = PARAM_PREFIX + name.replace(".", ":"), dict(self.module.named_parameters(recurse=False))
        if isinstance(first, nn.Parameter):  # from `pyro.module`, or a PyroModule
            if self.makes_weights and not any(first is weight for weight in self.module.parameters()):
                self.module.register_parameter(key, first)
            message.update(value=first, done=True, stop=True)
        elif self.makes_weights and (first is not None or key in existing):
            weight = existing[key] if key in existing else self._create(key, first, message["kwargs"].get("constraint"))
            value = transform_to(self.module.param_constraints[key])(weight.view_as(weight))  # type: ignore[index]
            message.update(value=_with_source(value, weight), done=True, stop=True)
        elif first is None:  # a PyroModule reads its own weight, which the model has registered
            message["stop"] = True

    @torch.no_grad()
    def _create(self, key: str, first: Any, constraint: constraints.Constraint | None) -> nn.Parameter:
        constraint = constraint or constraints.real
        vars(self.module).setdefault("param_constraints", {})[key] = constraint
        weight = nn.Parameter(transform_to(constraint).inv(first() if callable(first) else first).clone())
        self.module.register_parameter(key, weight)
        return weight


def try_part(part: nn.Module, failure: str, *example: Tensor) -> Any:
    """Call a user's module for the first time. Any weight that it reaches through Pyro's store is its own from now on.

    `failure` starts the message, in case the call fails.
    """
    isolate_pyro_modules(part.float())  # it was float64 if that was the default when it was made
    try:
        with torch.no_grad(), poutine.block(), LocalParams(part):
            result = part(*example)
    except Exception as error:  # a user's code can fail in any way
        raise UsageError(f"{failure}: {error}") from error
    if _has_params(part):
        _keep_from_store(part)
    return result


def isolate_pyro_modules(part: nn.Module) -> None:
    """A `PyroModule` takes any weight that the store has under its name, and so would share another model's."""
    for module in part.modules():
        if isinstance(module, PyroModule):
            _keep_from_store(module)


def _has_params(part: nn.Module) -> bool:
    return any(name.startswith(PARAM_PREFIX) for name, _ in part.named_parameters(recurse=False))


def _keep_from_store(part: nn.Module) -> None:
    """Each call of the part gets an empty store, and has its `pyro.param` answered."""
    if "_open_calls" not in vars(part):
        vars(part)["_open_calls"] = []
        part.register_forward_pre_hook(_open_call)
        part.register_forward_hook(_close_call, always_call=True)


def _open_call(part: nn.Module, _inputs: Any) -> None:
    vars(part)["_open_calls"].append(stack := ExitStack())
    stack.enter_context(empty_store())
    stack.enter_context(LocalParams(part, makes_weights=_has_params(part)))


def _close_call(part: nn.Module, _inputs: Any, _output: Any) -> None:
    vars(part)["_open_calls"].pop().close()


HOOKS = (_open_call, _close_call)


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
