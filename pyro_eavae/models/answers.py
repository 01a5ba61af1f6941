"""What `EAVAE.posterior`, `decode`, `reconstruct` and `sample` do.

Each has a shortcut for our own `model` and `guide`. For any others, the answer is read from traces.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import scipy.stats
import torch
from pyro import poutine
from torch import Tensor

from pyro_eavae.chunks import chunk_size
from pyro_eavae.devices import has_bf16, seeded
from pyro_eavae.errors import UsageError
from pyro_eavae.models.decoders import ConvDecoder
from pyro_eavae.models.distributions import centre_of
from pyro_eavae.models.elbo import image_losses
from pyro_eavae.models.masks import as_mask
from pyro_eavae.models.modes import evaluating
from pyro_eavae.models.posterior import NODES, Posterior, closed_form_moments
from pyro_eavae.models.program import Draws, Pass, Program, encoded
from pyro_eavae.models.refine import RefinedPosterior, refine
from pyro_eavae.models.traced_moments import traced_moments
from pyro_eavae.models.transport import Transport, noise_at, noise_size, split_noise

if TYPE_CHECKING:
    from pyro_eavae.models.vae import EAVAE

MOST_IMAGES_AT_ONCE = 512
ElboPrecision = Literal["fp32", "quickest"]


class Explanation(NamedTuple):
    """What the model makes of a batch: its posterior, the images decoded from the means, and a rough ELBO (N,)."""

    posterior: Posterior
    reconstruction: Tensor
    elbo: Tensor


def as_images(vae: "EAVAE", x: Any) -> Tensor:
    """A user's array or tensor, as a batch that the model can take."""
    x = torch.as_tensor(np.array(x) if isinstance(x, np.ndarray) else x[:])
    if x.shape[1:] != (shape := vae.architecture.shape):
        raise UsageError(f"The model takes batches (N, {str(shape)[1:-1]}), and this one is {tuple(x.shape)}.")
    return x.to(next(vae.parameters()).dtype)


@torch.no_grad()
def guide_posterior(vae: "EAVAE", x: Any, mask: Any = None) -> Posterior:
    with evaluating(vae):
        return Posterior.join(_moments(vae, piece, seen).to(piece.device) for piece, seen in _pieces(vae, x, mask))


def refined_posterior(vae: "EAVAE", x: Any, mask: Any = None) -> RefinedPosterior:
    x = as_images(vae, x)
    return refine(vae, x, as_mask(mask, x.shape))


@torch.no_grad()
def decode(vae: "EAVAE", z: Tensor, s: Tensor | None) -> Tensor:
    """Any further latents of a user's model take their priors' medians."""
    shape, device = vae.architecture.shape, z.device
    weight = next(vae.parameters())
    z, s = z.to(weight), None if s is None else s.to(weight)
    if not vae.overrides("model"):
        with evaluating(vae):
            return centre_of(vae.x_given(z, s)).to(device)
    scales = (vae.scale.count,) if vae.scale.count > 1 else ()
    s = z.new_ones(scales) if s is None else s
    lead = torch.broadcast_shapes(z.shape[:-1], s.shape[: s.dim() - len(scales)])
    latents = {
        "z": z.expand((*lead, -1)).reshape(math.prod(lead), -1),
        "s": s.expand((*lead, *scales)).reshape(-1, *scales),
    }
    program = Program(vae, z.new_zeros(math.prod(lead), *shape))
    return _mean_images(program, latents, from_guide=False).reshape(*lead, *shape).to(device)


@torch.no_grad()
def reconstruct(vae: "EAVAE", x: Any, mask: Any = None) -> Tensor:
    with evaluating(vae):
        return torch.cat([explain(vae, piece, seen).reconstruction for piece, seen in _pieces(vae, x, mask)])


@torch.no_grad()
def sample(vae: "EAVAE", count: int, noise: bool) -> Tensor:
    blank = next(vae.parameters()).new_zeros(count, *vae.architecture.shape)
    with evaluating(vae), poutine.block():
        pixels = poutine.trace(vae.model).get_trace(blank).nodes["x"]["fn"]
        return (pixels.sample() if noise else centre_of(pixels)).reshape(blank.shape).cpu()


@torch.no_grad()
def explain(vae: "EAVAE", x: Tensor, mask: Tensor | None = None, elbo: ElboPrecision | None = None) -> Explanation:
    """For one batch, which is encoded once. Nothing depends on chance, or on the other images."""
    with evaluating(vae):
        program = Program(vae, x, mask) if elbo or vae.overrides("model") else None
        q = _moments(vae, x, mask, program)
        if program is None or not vae.overrides("model"):
            mean = decode(vae, q.z_mean, q.s_mean)
        else:
            mean = _mean_images(program, {"z": q.z_mean, "s": q.s_mean}, from_guide=True)
        elbos = _rough_elbo(program, elbo) if program and elbo else torch.full_like(q.width, torch.nan)
    return Explanation(q.to(x.device), mean.to(x.device), elbos.to(x.device))


@torch.no_grad()
def fixed_elbo(program: Program, draws: int = 2) -> Tensor:
    """The ELBO of each image, (N,), from the same guide quantiles for all."""
    sites = {name: site for name, site in program.sites.items() if not site.is_observed}
    size = noise_size(sites)
    # A plain VAE's z takes the levels that it has in an EA-VAE, after that of s.
    half = scipy.stats.qmc.LatinHypercube(size + (not program.vae.scale.count), rng=0).random(draws // 2)[:, -size:]
    noise = noise_at(np.concatenate([half, 1 - half]), program.x)

    def work(each: Pass) -> Draws:
        guide = each.guide(Transport(each, split_noise(noise, sites)))
        return {"loss": image_losses(each, each.model(each.replaying(guide)), guide)}

    with seeded(0):
        return -program.collect(len(noise), work)["loss"].mean(0)


def _rough_elbo(program: Program, precision: ElboPrecision) -> Tensor:
    """`quickest` runs our convolutional decoder in bf16 on a CPU that has it, which errs as much as two draws do."""
    vae = program.vae
    is_ours = isinstance(vae.decoder, ConvDecoder) and not vae.has_own_code
    is_quicker = is_ours and vae.device.type == "cpu" and has_bf16(vae.device)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "quickest" and is_quicker):
        return fixed_elbo(program)


def _pieces(vae: "EAVAE", x: Any, mask: Any) -> Iterator[tuple[Tensor, Tensor | None]]:
    values_each = max(NODES * vae.architecture.units, math.prod(vae.architecture.shape))
    size = chunk_size(values_each, most=MOST_IMAGES_AT_ONCE)
    mask = as_mask(mask, (len(x), *vae.architecture.shape))
    for start in range(0, max(len(x), 1), size):
        yield as_images(vae, x[start : start + size]), None if mask is None else mask[start : start + size]


def _moments(vae: "EAVAE", x: Tensor, mask: Tensor | None, program: Program | None = None) -> Posterior:
    if vae.overrides("guide", "s_guide", "z_guide") and len(x):
        program = program or Program(vae, x, mask)
        if vae.overrides("s_guide", "z_guide") or not _keeps_our_s_and_z(program):
            return traced_moments(program)
    if program is None:
        return closed_form_moments(vae, encoded(vae, x, mask))
    with program.memory:
        return closed_form_moments(vae, encoded(vae, program.x, program.mask))


def _keeps_our_s_and_z(program: Program) -> bool:
    """Whether a user's guide only adds sites, and draws s and z for these images just as ours would."""
    vae = program.vae
    with seeded(0), poutine.block(), program.memory:
        nodes = poutine.trace(program.run).get_trace(vae.guide).nodes
        if {"s", "z"} & nodes.keys() != {"z", *vae.scale.sites} or program.sites["z"].plates:
            return False
        encoding = encoded(vae, program.x, program.mask)
        ours = {"s": encoding.s, "z": encoding.z(nodes["s"]["value"] if vae.scale.count else None)}
    pairs = [(guide, nodes[name]["fn"], nodes[name]["value"]) for name, guide in ours.items() if guide is not None]
    return all(
        guide.shape() == theirs.shape() and guide.log_prob(value).allclose(theirs.log_prob(value), equal_nan=True)
        for guide, theirs, value in pairs
    )


def _mean_images(program: Program, latents: Draws, from_guide: bool) -> Tensor:
    """The latents that are not given take their medians under the guide, or under the prior."""
    sites = {name: site for name, site in program.sites.items() if name in latents}
    given = {name: latents[name].reshape(1, len(program.x), *site.plates, *site.event) for name, site in sites.items()}

    def work(each: Pass) -> Draws:
        with Transport(each, {}):
            handler = each.replaying(each.guide(each.given(given))) if from_guide else each.given(given)
            return {"x": each.read("x", centre_of(each.model(handler)["x"]["fn"]))}

    with seeded(0):
        return program.collect(1, work)["x"].reshape(program.x.shape)
