"""What every encoder takes and gives, and the marginal moments of the guide q(s | x) q(z | s, x) that it describes."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae.distributions.helpers import deep_copy, moments_of, quantile
from pyro_eavae.infer.posterior import mixture_moments
from pyro_eavae.infer.protocol import Moments
from pyro_eavae.infer.reparam import even_levels
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.decoders import Regression
from pyro_eavae.models.likelihoods import Likelihood
from pyro_eavae.models.params import weights_behind
from pyro_eavae.models.prior_parts import Prior, Scale
from pyro_eavae.observations import Observations

NODES, NODES_FOR_SEVERAL_SCALES = 20, 64
LEAST_WEIGHT = 1e-6  # nodes that weigh less are lost to rounding


class Encoding(NamedTuple):
    """q(s | x), which a plain VAE lacks, and the function from any s (..., N) to q(z | s, x)."""

    s: Distribution | None
    z: Callable[[Tensor | None], Distribution]


class Generative(NamedTuple):
    """The model's own parts. An encoder is handed them on every call, and keeps no reference that could go stale."""

    scale: Scale
    latent_prior: Prior
    decoder: nn.Module
    likelihood: Likelihood
    regression: Regression | None


class Encoder(nn.Module):
    """From a batch to an `Encoding`. Unless it `handles_masks`, missing values arrive imputed."""

    handles_masks = False

    def __init__(self, settings: Architecture) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, batch: Observations, generative: Generative) -> Encoding:
        raise NotImplementedError


def dense_layers(sizes: tuple[int, ...]) -> nn.Sequential:
    return nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.Softplus()) for pair in pairwise(sizes)))


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    """A layer for a correction, which starts as none."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def marginal_moments(encoding: Encoding, template: Tensor) -> Moments:
    """The means and sds of s and z, with s integrated out by a fixed quadrature in the precision of `template`."""
    if encoding.s is None:
        z_guide = encoding.z(None)
        return {"z": (z_guide.mean, z_guide.stddev)}
    levels, weights = _quadrature(encoding.s.event_shape)
    nodes = quantile(encoding.s, torch.tensor(levels, device=template.device)[:, None]).to(template.dtype)
    node_weights = torch.tensor(weights).to(template)
    s_moments = moments_of(encoding.s) or mixture_moments(node_weights, nodes, torch.zeros_like(nodes))
    z_guide = encoding.z(nodes)
    z_moments = z_guide.mean, z_guide.stddev
    depends_on_s = len(z_guide.batch_shape) > 1
    return {"s": s_moments, "z": mixture_moments(node_weights, *z_moments) if depends_on_s else z_moments}


def _quadrature(event_shape: torch.Size) -> tuple[np.ndarray, np.ndarray]:
    """Quantile levels and their weights: Gauss-Laguerre in each tail's log probability, or a Latin hypercube."""
    if event_shape:
        levels = even_levels(NODES_FOR_SEVERAL_SCALES, event_shape[0])
        return levels, np.full(len(levels), 1 / len(levels))
    depths, half_weights = np.polynomial.laguerre.laggauss(NODES // 2)
    depths, half_weights = depths[half_weights > LEAST_WEIGHT], half_weights[half_weights > LEAST_WEIGHT]
    tail = np.exp(-depths) / 2
    return np.concatenate([tail, 1 - tail]), np.tile(half_weights, 2) / 2


class StandaloneEncoder(nn.Module):
    """Copies of the encoder and of the parts that it reads, as a plain module for other networks and `torch.export`."""

    def __init__(self, encoder: Encoder, generative: Generative, example: Observations) -> None:
        super().__init__()
        self.encoder, parts = deep_copy((encoder, generative))
        self.scale, self.latent_prior, self.decoder, self.likelihood, self.regression = parts
        self.eval()
        # The weights that it does not use are frozen, since DistributedDataParallel would wait for their gradients.
        with torch.enable_grad():
            total = torch.stack([moment.sum() for moment in self(example.values, example.covariates)]).sum()
        used = set(map(id, weights_behind([total])))
        for weight in self.parameters():
            weight.requires_grad_(id(weight) in used)

    def forward(self, x: Tensor, covariates: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The guide's z_mean, z_std, s_mean and s_std for a batch, in the module's own dtype."""
        covariates = self.encoder.settings.as_covariates(covariates, x.shape[0])
        if covariates is not None and not torch.compiler.is_exporting():  # the check branches on values
            self.encoder.settings.check_covariate_values(covariates)
        weight = next(self.encoder.parameters())
        if weight.dtype.itemsize < torch.float32.itemsize:  # the tails of the distributions overflow in 16 bits
            state = dict(self.named_parameters()) | dict(self.named_buffers())
            wide = {name: value.float() for name, value in state.items() if value.is_floating_point()}
            moments = torch.func.functional_call(self, wide, (x, covariates))
            return tuple(moment.to(weight.dtype) for moment in moments)

        generative = Generative(self.scale, self.latent_prior, self.decoder, self.likelihood, self.regression)
        with pyro.validation_enabled(False):  # its checks branch on values, which cannot be exported
            moments = marginal_moments(self.encoder(Observations(x.to(weight), None, covariates), generative), weight)
        z_mean, z_std = moments["z"]
        s_mean, s_std = moments.get("s") or (torch.ones_like(z_mean[:, 0]), torch.zeros_like(z_mean[:, 0]))
        return z_mean, z_std, s_mean, s_std
