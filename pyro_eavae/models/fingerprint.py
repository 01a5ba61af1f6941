"""A model's weights as they are saved, with a log-density fingerprint where its code is a user's.

Code is never stored. The fingerprint is a few draws, with each site's log density at them. Code that is passed again
at load must give those densities back, or it is another model.
"""

import torch
from torch import Tensor

from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.infer.protocol import evaluating
from pyro_eavae.infer.traces import Draws, VectorisedProgram, scaled_and_masked
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.validate import keeps_state_in_python
from pyro_eavae.observations import Observations

PREFIX = "witness/"  # the name under which run folders keep the fingerprint, among the weights
OBSERVATIONS = 4
TOLERANCE = 2e-3


class AnotherModel(UsageError):
    """The weights were trained in a model that is not this one."""


def snapshot(vae: EAVAE, with_fingerprint: bool = False) -> Draws:
    weights = {name: value.to("cpu", copy=True) for name, value in vae.state_dict().items()}
    return weights | _fingerprint(vae) if with_fingerprint else weights


def without_fingerprint(saved: Draws) -> Draws:
    return {name: value for name, value in saved.items() if not name.startswith(PREFIX)}


def restore(vae: EAVAE, saved: Draws) -> None:
    """If the weights or their fingerprint do not fit, the model is left as it was."""
    before = snapshot(vae)
    try:
        try:
            vae.load_state_dict(without_fingerprint(saved))
        except RuntimeError as error:
            raise AnotherModel(f"its weights do not fit ({' '.join(str(error).split()[5:]):.200})") from None
        _check_fingerprint(vae, saved)
    except AnotherModel:
        vae.load_state_dict(before)
        raise


@torch.no_grad()
def _fingerprint(vae: EAVAE) -> Draws:
    """Its observations are drawn from the model, so that it holds none of the training data."""
    with seeded(0), evaluating(vae):
        covariates = vae.blank_observations(OBSERVATIONS).covariates
        x = vae.sample(OBSERVATIONS, noise=True, covariates=covariates).nan_to_num(0, 0, 0).clamp(-1e4, 1e4)
        if keeps_state_in_python(vae, _batch(vae, x)):
            return {}  # it would not give the same densities twice
        program = VectorisedProgram(vae, _batch(vae, x))
        draws = program.collect(1, lambda particles: particles.values(particles.guide()))
    entries = {"x": x, **{f"draw/{name}": value for name, value in draws.items()}}
    entries |= {f"density/{name}": value for name, value in _densities(program, draws).items()}
    return {PREFIX + name: value.cpu() for name, value in entries.items()}


def _check_fingerprint(vae: EAVAE, saved: Draws) -> None:
    if PREFIX + "x" not in saved:
        return
    draws, expected = _entries(saved, PREFIX + "draw/"), _entries(saved, PREFIX + "density/")
    program = VectorisedProgram(vae, _batch(vae, saved[PREFIX + "x"]))
    if (sites := {name.partition("/")[2] for name in expected}) != set(program.sites):
        raise AnotherModel(f"its sites were {', '.join(sorted(sites))}")
    found = _densities(program, draws)
    for name in sorted(expected, reverse=True):  # the model's first: a changed prior also changes its guide
        side, _, site = name.partition("/")
        density = found.get(name, torch.empty(0)).cpu().to(expected[name])
        if density.shape != expected[name].shape or not density.allclose(expected[name], TOLERANCE, TOLERANCE, True):
            raise AnotherModel(f"with the same weights, its {side} gave the site {site!r} another density")


@torch.no_grad()
def _densities(program: VectorisedProgram, draws: Draws) -> Draws:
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
    return found


def _batch(vae: EAVAE, x: Tensor) -> Observations:
    return Observations(x, None, vae.blank_observations(len(x)).covariates).to(vae.device)


def _entries(saved: Draws, prefix: str) -> Draws:
    return {name.removeprefix(prefix): value for name, value in saved.items() if name.startswith(prefix)}
