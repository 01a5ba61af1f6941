"""The scale as a part of a model: none, one for the whole image, or several that share out the units."""

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_eavae.models.decoders import decode_any
from pyro_eavae.models.prior_facts import over
from pyro_eavae.models.prior_parts import Prior

FIRST_DIFFERENCE = 0.3  # between the scales' loadings: if they started equal, they would stay so


class Scale(nn.Module):
    """By itself, the scale of a plain VAE: it adds no site, and answers as if s were 1."""

    count = 0
    sites: tuple[str, ...] = ()

    def __init__(self, prior: Prior | None = None) -> None:
        super().__init__()
        self.prior = prior

    def distribution(self) -> Distribution | None:
        """The prior of the site `s`."""
        return None

    def sample(self, distribution: Distribution | None) -> Tensor | None:
        return None

    def signal(self, decoder: nn.Module, z: Tensor, s: Tensor | None) -> Tensor:
        """s · f(z), as (..., C, H, W)."""
        signal = decode_any(decoder, z)
        return signal if s is None else s[..., None, None, None] * signal

    def gains(self, s: Tensor | None) -> Tensor | float:
        """What each unit of z is multiplied by, as (..., 1) or (..., units)."""
        return 1.0 if s is None else s[..., None]

    def overall(self, s: Tensor | None) -> Tensor | float:
        """What the decoder's bias is multiplied by, as (..., 1)."""
        return self.gains(s)


class OneScale(Scale):
    """The paper's model: `s` is (N,)."""

    count = 1
    sites = ("s",)
    prior: Prior

    def distribution(self) -> Distribution:
        return self.prior()

    def sample(self, distribution: Distribution | None) -> Tensor:
        return pyro.sample("s", distribution)


class SeveralScales(OneScale):
    """`s` is (N, count). Unit j of a linear decoder has the gain Π_k s_k ^ loadings[k, j]."""

    def __init__(self, prior: Prior, count: int, units: int) -> None:
        super().__init__(prior)
        self.count = count
        # Together they start as one scale whose logarithm varies as much as the prior's.
        self.loadings = nn.Parameter((1 + FIRST_DIFFERENCE * torch.randn(count, units)) / count**0.5)

    def distribution(self) -> Distribution:
        return over(self.prior(), self.count)

    def signal(self, decoder: nn.Module, z: Tensor, s: Tensor | None) -> Tensor:
        if s is None:
            return decode_any(decoder, z)
        overall = self.overall(s)
        return overall[..., None, None] * decode_any(decoder, z * self.gains(s) / overall)

    def gains(self, s: Tensor | None) -> Tensor:
        assert s is not None
        with torch.autocast(s.device.type, enabled=False):  # a posterior can be narrower than a bf16 step
            return (s.log() @ self.loadings).exp()

    def overall(self, s: Tensor | None) -> Tensor:
        """The geometric mean of the gains."""
        assert s is not None
        return (s.log() * self.loadings.mean(1)).sum(-1, keepdim=True).exp()


def make_scale(prior: Prior | None, count: int, units: int) -> Scale:
    if prior is None:
        return Scale()
    return OneScale(prior) if count == 1 else SeveralScales(prior, count, units)
