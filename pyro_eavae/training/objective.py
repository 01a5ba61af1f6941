"""The loss of a batch and its gradients, by stock Pyro or by our own reading of the same traces."""

from collections.abc import Callable, Sequence

import pyro
import torch
from pyro.infer import ELBO, TraceMeanField_ELBO
from torch import Tensor

from pyro_eavae.models.elbo import loss_terms
from pyro_eavae.models.modes import evaluating
from pyro_eavae.models.program_checks import guide_only_weights
from pyro_eavae.models.vae import EAVAE

# From a batch and its factors to the loss and then one gradient per weight. The factors are β of z, β of s,
# 1 / the batch's size, and the weight of the faded images.
Gradients = Callable[[Tensor, Tensor], Sequence[Tensor]]
Differentiate = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]

# An image is faded by a factor whose logarithm is even over this range. At the low end it is blank to any model.
FAINTEST = 1e-3


class Objective:
    """With `fading`, the guide also learns from that share of each batch faded towards the background.

    The model has no part in that gradient, and the loss that is reported is that of the real images alone.
    """

    def __init__(self, vae: EAVAE, example: Tensor, fading: float = 0.0, loss: ELBO | None = None) -> None:
        self.vae, self.fading, self.elbo = vae, fading, loss or TraceMeanField_ELBO()
        self.weights = [weight for weight in vae.parameters() if weight.requires_grad]
        self.guide_weights = guide_only_weights(vae, example) if fading else []
        with evaluating(vae):
            self.background = vae.pixels.background

    def stock(self, x: Tensor, factors: Tensor) -> list[Tensor]:
        return self._with_fading(self._by_pyro, x, factors)

    def traced(self, x: Tensor, factors: Tensor) -> list[Tensor]:
        """`TraceMeanField_ELBO` without its waits for the host, so that it can be recorded."""
        return self._with_fading(self._by_terms, x, factors)

    def _with_fading(self, differentiate: Differentiate, x: Tensor, factors: Tensor) -> list[Tensor]:
        # Validation would turn a diverged run into a traceback, before the loop can explain it.
        with pyro.validation_enabled(False):
            loss, *gradients = differentiate(x, factors, self.weights)
            if self.guide_weights:
                with evaluating(self.vae):  # faded images must not reach batch norms' running statistics
                    _, *extra = differentiate(self._faded(x), factors, self.guide_weights)
                by_weight = dict(zip(self.guide_weights, extra))
                gradients = [
                    gradient + factors[3] * by_weight[weight] if weight in by_weight else gradient
                    for weight, gradient in zip(self.weights, gradients)
                ]
        # Fused Adam reads a gradient as if it were laid out like its weight.
        return [loss, *(gradient.contiguous() for gradient in gradients)]

    def _faded(self, x: Tensor) -> Tensor:
        some = x[: max(1, round(self.fading * len(x)))]
        faded = self.background + FAINTEST ** torch.rand_like(some[:, :1, :1, :1]) * (some - self.background)
        if not self.vae.pixels.has_sigma:
            return faded
        # Half get noise, up to the model's own: a pattern of mere noise must be explained away too.
        share_of_sigma = (2 * torch.rand_like(some[:, :1, :1, :1]) - 1).clamp(min=0)
        return faded + share_of_sigma * self.vae.pixels.linearised(some)[1].detach() * torch.randn_like(some)

    def _by_terms(self, x: Tensor, factors: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
        beta_z, beta_s, per_image = factors[:3].unbind()
        terms = loss_terms(self.vae, x, beta_z, beta_s)
        loss = per_image * torch.stack([term.sum() for term in terms.values()]).sum()
        with torch.autocast(x.device.type, enabled=False):
            return [loss.detach(), *torch.autograd.grad(loss, weights, materialize_grads=True)]

    def _by_pyro(self, x: Tensor, factors: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
        beta_z, beta_s, per_image = factors[:3].unbind()
        self.vae.zero_grad()
        loss = self.elbo.loss_and_grads(self.vae.model, self.vae.guide, x, beta_z, beta_s)
        gradients = [torch.zeros_like(weight) if weight.grad is None else per_image * weight.grad for weight in weights]
        self.vae.zero_grad()
        return [per_image * loss, *gradients]
