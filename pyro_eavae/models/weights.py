"""A model's weights as they are saved, with a witness where its code is a user's.

Code is never stored. The witness is a few draws with each site's log density at them. Code that is passed again at
load must give those densities back, or it is another model.
"""

import torch
from torch import Tensor

from pyro_eavae.devices import seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.models.modes import evaluating
from pyro_eavae.models.program import Draws, Pass, Program, weighed
from pyro_eavae.models.program_checks import keeps_state_in_python
from pyro_eavae.models.vae import EAVAE

WITNESS = "witness/"
WITNESS_IMAGES = 4
TOLERANCE = 2e-3


class AnotherModel(UsageError):
    """The weights were trained in a model that is not this one."""


def snapshot(vae: EAVAE, witnessed: bool = False) -> Draws:
    weights = {name: value.to("cpu", copy=True) for name, value in vae.state_dict().items()}
    return weights | _witness(vae) if witnessed else weights


def without_witness(saved: Draws) -> Draws:
    return {name: value for name, value in saved.items() if not name.startswith(WITNESS)}


def restore(vae: EAVAE, saved: Draws) -> None:
    """If the weights or their witness do not fit, the model is left as it was."""
    before = snapshot(vae)
    try:
        try:
            vae.load_state_dict(without_witness(saved))
        except RuntimeError as error:
            raise AnotherModel(f"its weights do not fit ({' '.join(str(error).split()[5:]):.200})") from None
        _check_witness(vae, _entries(saved, ""))
    except AnotherModel:
        vae.load_state_dict(before)
        raise


@torch.no_grad()
def _witness(vae: EAVAE) -> Draws:
    """Its images are made up, so that a run folder holds none of the training data."""
    with seeded(0), evaluating(vae):
        x = vae.sample(WITNESS_IMAGES, noise=True).nan_to_num(0, 0, 0).clamp(-1e4, 1e4)
        if keeps_state_in_python(vae, x.to(vae.device)):
            return {}  # it would not give the same densities twice
        program = Program(vae, x)
        draws = program.collect(1, lambda each: each.values(each.guide()))
    entries = {"x": x, **{f"draw/{name}": value for name, value in draws.items()}}
    entries |= {f"density/{name}": value for name, value in _densities(program, draws).items()}
    return {WITNESS + name: value.cpu() for name, value in entries.items()}


def _check_witness(vae: EAVAE, witness: Draws) -> None:
    if not witness:
        return
    draws, expected = _entries(witness, "draw/", ""), _entries(witness, "density/", "")
    program = Program(vae, witness["x"])
    if (sites := {name.partition("/")[2] for name in expected}) != set(program.sites):
        raise AnotherModel(f"its sites were {', '.join(sorted(sites))}")
    found = _densities(program, draws)
    for name in sorted(expected, reverse=True):  # the model's first: a changed prior also changes its guide
        side, _, site = name.partition("/")
        density = found.get(name, torch.empty(0)).cpu().to(expected[name])
        if density.shape != expected[name].shape or not density.allclose(expected[name], TOLERANCE, TOLERANCE, True):
            raise AnotherModel(f"with the same weights, its {side} gave the site {site!r} another density")


@torch.no_grad()
def _densities(program: Program, draws: Draws) -> Draws:
    def work(each: Pass) -> Draws:
        found = {}
        for side, nodes in (("model", each.model(each.given(draws))), ("guide", each.guide(each.given(draws)))):
            for name, node in nodes.items():
                density = node["fn"].log_prob(node["value"])
                # The weight of a global site follows the size of the training set, which is not part of the model.
                is_local = program.sites[name].is_local
                found[f"{side}/{name}"] = each.read(name, weighed(node, density) if is_local else density, event=())
        return found

    with seeded(0):
        return program.collect(1, work)


def _entries(tensors: dict[str, Tensor], group: str, prefix: str = WITNESS) -> Draws:
    start = prefix + group
    return {name.removeprefix(start): value for name, value in tensors.items() if name.startswith(start)}
