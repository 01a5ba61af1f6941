"""The terms of `TraceMeanField_ELBO`, kept apart and per image. Pyro only returns their total."""

import pyro
import scipy.stats
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from pyro_eavae.models.encoders import Encoding
from pyro_eavae.models.families import quantile
from pyro_eavae.models.vae import EAVAE, Beta


def loss_terms(vae: EAVAE, x: Tensor, beta_z: Beta = 1.0, beta_s: Beta = 1.0) -> dict[str, Tensor]:
    """One draw of the loss by site, each (N,): −log p(x | s, z) under `x`, and the weighted KLs under `z` and `s`."""
    guide = poutine.trace(vae.guide).get_trace(x, beta_z, beta_s)
    model = poutine.trace(poutine.replay(vae.model, guide)).get_trace(x, beta_z, beta_s)
    observed = model.nodes["x"]
    terms = {"x": -observed["fn"].log_prob(observed["value"])}
    for name in _latent_sites(guide):
        q, p, value = guide.nodes[name]["fn"], model.nodes[name]["fn"], guide.nodes[name]["value"]
        terms[name] = guide.nodes[name]["scale"] * _kl(q, p, value)
    return terms


@torch.no_grad()
def sampled_kl_sites(vae: EAVAE) -> list[str]:
    """The sites whose KL has no closed form. Pyro samples those without a word."""
    blank = torch.zeros(1, *vae.architecture.shape)
    guide, model = (poutine.trace(program).get_trace(blank) for program in (vae.guide, vae.model))
    sampled = []
    for name in _latent_sites(guide):
        try:
            kl_divergence(guide.nodes[name]["fn"], model.nodes[name]["fn"])
        except NotImplementedError:
            sampled.append(name)
    return sampled


@torch.no_grad()
def fixed_elbo(vae: EAVAE, x: Tensor, encoding: Encoding, draws: int = 2) -> Tensor:
    """The ELBO of each image, (N,), from the same guide quantiles for all: no chance, and no effect of the batch."""
    half = scipy.stats.qmc.LatinHypercube(vae.architecture.units + 1, rng=0).random(draws // 2)
    levels = torch.tensor(half, device=vae.device).clamp(1e-6, 1 - 1e-6)
    levels = torch.cat([levels, 1 - levels])[:, None]
    s, kl = None, torch.zeros(())
    with pyro.validation_enabled(False):
        if vae.scale_prior is not None:
            s = quantile(q := vae.s_guide(encoding), levels[..., 0]).float()
            kl = _kl(q, vae.scale_prior, s)
        z = quantile(q := vae.z_guide(encoding, s), levels[..., 1:]).float()
        fit = vae.x_given(z, s).log_prob(x.to(vae.device))
        return (fit - kl - _kl(q, vae.z_prior(), z)).mean(0).to(x.device)


def _kl(q: Distribution, p: Distribution, draw: Tensor) -> Tensor:
    try:
        return kl_divergence(q, p)
    except NotImplementedError:
        return q.log_prob(draw) - p.log_prob(draw)


def _latent_sites(guide: poutine.Trace) -> list[str]:
    return [name for name in ("s", "z") if name in guide.nodes]
