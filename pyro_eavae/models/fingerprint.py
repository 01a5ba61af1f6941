"""The one way to know that a model has changed: its fingerprint.

A model is its values and its code. Its values are its weights, buffers, fixed priors and plain settings, and the
fingerprint has their exact checksum. Code cannot be summed, and is never stored. So where some of it is a user's, the
fingerprint also has what it computes: each site's log density at a few draws, which must come back up to rounding.
"""

import zlib
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pyro_eavae.devices import seeded
from pyro_eavae.distributions.helpers import arguments_of
from pyro_eavae.errors import UsageError
from pyro_eavae.infer.protocol import evaluating
from pyro_eavae.infer.traces import Draws, VectorisedProgram, scaled_and_masked
from pyro_eavae.models import params
from pyro_eavae.models.prior_parts import FixedPrior
from pyro_eavae.models.priors import PriorSpec
from pyro_eavae.models.validate import keeps_state_in_python
from pyro_eavae.observations import Observations

PREFIX = "witness/"  # the name under which run folders keep the draws and their densities, among the weights
LABELLED = "(labels)"  # stands for all the sites that a model observes only when it is given labels
OBSERVATIONS = 4
TOLERANCE = 2e-3
LIBRARIES = ("torch", "pyro", "pyro_eavae")
NOT_SETTINGS = ("training", "training_size")
SUMMED_AT_ONCE = 2**22


class AnotherModel(UsageError):
    """The weights were trained in a model that is not this one."""


def fingerprint(vae: Any) -> int:
    """A number that stays the same while the model does, on any device. Only a few bytes go to the host."""
    values = checksum(vae)
    if not vae.parts.has_user_code:
        return values
    if vae._witness is None or vae._witness[0] != values or _difference(vae, vae._witness[1]):
        vae._witness = values, _witness(vae)
    return checksum(*vae._witness[1].values()) ^ values


def checksum(*things: nn.Module | Tensor) -> int:
    """Of tensors, and of modules' values, as float32. It is summed on their device."""
    modules = [module for thing in things if isinstance(thing, nn.Module) for module in thing.modules()]
    tensors = [thing for thing in things if isinstance(thing, Tensor)]
    for module in modules:
        tensors += module.parameters(recurse=False)
        tensors += [value for value in _settings(module).values() if isinstance(value, Tensor)]
    flat = [tensor.detach().to(tensors[0].device, torch.float32).flatten() for tensor in tensors if tensor.numel()]
    pieces = torch.cat(flat).view(torch.int32).split(SUMMED_AT_ONCE) if flat else ()
    # Each value's bits are weighted by its place, so that swapping two values shows. The sums may wrap around.
    sums = [(bits * torch.arange(1, 2 * len(bits), 2, device=bits.device)).sum() for bits in pieces]
    return zlib.crc32(repr([sums and torch.stack(sums).tolist(), outline(modules)]).encode())


def outline(modules: Any) -> list[Any]:
    """The classes of some modules, their plain numbers, and a user's hooks. A run folder holds none of these."""
    outlines = []
    for module in modules:
        numbers = [each for each in _settings(module).values() if isinstance(each, int | float)]
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        users_hooks = sum(hook not in params.HOOKS for hook in hooks)
        outlines.append((type(module).__name__, numbers, users_hooks))
    return outlines


def _settings(module: nn.Module) -> dict[str, Any]:
    """A user's class may count its calls, so its attributes matter only as far as they show in the densities."""
    if type(module).__module__.partition(".")[0] not in LIBRARIES:
        return {}
    if isinstance(module, FixedPrior):
        return arguments_of(module.distribution)
    numbers = {name: value for name, value in vars(module).items() if isinstance(value, int | float)}
    public = {name: numbers[name] for name in sorted(numbers) if name[0] != "_" and name not in NOT_SETTINGS}
    return public | dict(module.named_buffers(recurse=False))


def snapshot(vae: Any, with_fingerprint: bool = False) -> Draws:
    """A copy of the weights on the CPU, for saving."""
    vae._refuse_edited_priors()
    for site, prior in vae.parts.priors.items():
        if isinstance(prior, FixedPrior) and not prior.spec.own and (now := PriorSpec.of(prior())) != prior.spec:
            name = "scale_prior" if site == "s" else "latent_prior"
            raise UsageError(
                f"The prior {prior.spec} was changed in place, and neither the guide nor the saved settings follow "
                f"that. Give a new one: build(..., {name}={now})."
            )
    weights = {name: value.to("cpu", copy=True) for name, value in vae.state_dict().items()}
    return weights | _witness(vae) if with_fingerprint else weights


def without_fingerprint(saved: Draws) -> Draws:
    return {name: value for name, value in saved.items() if not name.startswith(PREFIX)}


def restore(vae: Any, saved: Draws) -> None:
    """If the weights do not fit, or the code gives other densities with them, the model is left as it was."""
    before = snapshot(vae)
    try:
        vae.load_state_dict(without_fingerprint(saved))
    except RuntimeError as error:
        difference: str | None = f"its weights do not fit ({' '.join(str(error).split()[5:]):.200})"
    else:
        difference = _difference(vae, saved)
    if difference:
        vae.load_state_dict(before)
        raise AnotherModel(difference)


@torch.no_grad()
def _witness(vae: Any) -> Draws:
    """A few draws, and their densities. The observations come from the model, so it holds none of the training data."""
    with seeded(0), evaluating(vae):
        covariates = vae.queries.blank_observations(OBSERVATIONS).covariates
        x = vae.sample(OBSERVATIONS, noise=True, covariates=covariates).float().nan_to_num(0, 0, 0).clamp(-1e4, 1e4)
        program = _program(vae, x)
        if keeps_state_in_python(vae, program.batch):
            return {}  # it would not give the same densities twice
        draws = program.collect(1, lambda particles: particles.values(particles.guide()))
    entries = {"x": x, **{f"draw/{name}": value for name, value in draws.items()}}
    entries |= {f"density/{name}": value for name, value in _densities(vae, program, draws).items()}
    return {PREFIX + name: value.cpu() for name, value in entries.items()}


def _difference(vae: Any, saved: Draws) -> str | None:
    """How the model's code differs from that which gave some saved densities, if it does."""
    if PREFIX + "x" not in saved:
        return None
    draws, expected = _entries(saved, PREFIX + "draw/"), _entries(saved, PREFIX + "density/")
    program = _program(vae, saved[PREFIX + "x"])
    if (sites := {name.partition("/")[2] for name in expected}) - {LABELLED} != set(program.sites):
        return f"its sites were {', '.join(sorted(sites))}"
    draws |= {name: value.to(program.x) for name, value in draws.items() if value.is_floating_point()}
    found = _densities(vae, program, draws)
    for name in sorted(expected, reverse=True):  # the model's first: a changed prior also changes its guide
        side, _, site = name.partition("/")
        density = found.get(name, torch.empty(0)).cpu().to(expected[name])
        if density.shape != expected[name].shape or not density.allclose(expected[name], TOLERANCE, TOLERANCE, True):
            return f"with the same weights, its {side} gave the site {site!r} another density"
    return None


@torch.no_grad()
def _densities(vae: Any, program: VectorisedProgram, draws: Draws) -> Draws:
    with seeded(0), program.one_pass() as particles:
        sides = {"model": particles.model(particles.given(draws)), "guide": particles.guide(particles.given(draws))}
        found = {}
        for side, nodes in sides.items():
            for name, node in nodes.items():
                try:
                    density = node["fn"].log_prob(node["value"])
                except (KeyError, NotImplementedError):  # a flow with no inverse scores only its own draws
                    continue
                # The weight of a global site follows the size of the training set, which is not part of the model.
                if program.sites[name].is_local:
                    density = scaled_and_masked(node, density)
                found[f"{side}/{name}"] = particles.read(name, density, event=())
    if vae.queries.reads_labels:
        found[f"model/{LABELLED}"] = _density_of_labels(program, draws)
    return found


def _density_of_labels(program: VectorisedProgram, draws: Draws) -> Tensor:
    """The summed log density of the sites that the model observes only when it is given labels.

    The labels are made up: 0 and 1 in turn, as integers or else as floats. If the model accepts neither, the result
    is 0, and a change to those sites goes unnoticed.
    """
    classes, nothing = torch.arange(len(program.x)) % 2, program.x.new_zeros(())
    for labels in (classes, classes.float()):
        labelled = program.on(replace(program.batch, labels=labels))
        with suppress(Exception), seeded(0), labelled.one_pass() as particles:  # a user's code can fail in any way
            nodes = particles.model(particles.given(draws))
            observed = [node for name, node in nodes.items() if node["is_observed"] and name not in program.sites]
            terms = [scaled_and_masked(node, node["fn"].log_prob(node["value"])).sum() for node in observed]
            return sum(terms, nothing)
    return nothing


def _program(vae: Any, x: Tensor) -> VectorisedProgram:
    return VectorisedProgram(vae, Observations(x, None, vae.queries.blank_observations(len(x)).covariates))


def _entries(saved: Draws, prefix: str) -> Draws:
    return {name.removeprefix(prefix): value for name, value in saved.items() if name.startswith(prefix)}
