"""The loss of a batch and its gradients: the negative ELBO for each observation, and what fading adds for the guide."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import pyro
import torch
from pyro.infer import ELBO, TraceMeanField_ELBO
from torch import Tensor

from pyro_eavae.infer.elbo import loss_terms
from pyro_eavae.infer.protocol import evaluating
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.likelihoods import AddedNoise
from pyro_eavae.models.validate import guide_only_weights
from pyro_eavae.observations import Observations

# From a batch and its coefficients to the loss, followed by one gradient for each weight. The coefficients are β_z,
# β_s, 1 / the batch's size, and the weight of the faded copies. As a tensor, they can change without a new graph.
Gradients = Callable[[Observations, Tensor], Sequence[Tensor]]
Differentiate = Callable[[Observations, Tensor, Sequence[Tensor]], list[Tensor]]

FAINTEST = 1e-3  # copies are faded by a log-uniform factor from here to 1. At this end they are blank to any model


class Objective:
    """`stock` asks a Pyro ELBO. A call gives the same as `TraceMeanField_ELBO`, in a form that can be traced.

    With `fading`, the guide also learns from that share of each batch, faded towards the background. The model has no
    part in that gradient, and the loss that is reported is that of the real observations alone.
    """

    def __init__(
        self, vae: EAVAE, example: Observations, fading: float = 0.0, loss: ELBO | None = None, bf16: bool = False
    ) -> None:
        self.vae, self.fading, self.elbo, self.bf16 = vae, fading, loss or TraceMeanField_ELBO(), bf16
        self.weights: list[Tensor] = [weight for weight in vae.parameters() if weight.requires_grad]
        self.guide_weights = guide_only_weights(vae, example) if fading else []
        with evaluating(vae):
            self.background = vae.queries.background

    def __call__(self, batch: Observations, coefficients: Tensor) -> list[Tensor]:
        with torch.autocast(batch.values.device.type, torch.bfloat16, self.bf16):
            return self._with_fading(self._by_terms, batch, coefficients)

    def stock(self, batch: Observations, coefficients: Tensor) -> list[Tensor]:
        return self._with_fading(self._by_pyro, batch, coefficients)

    def _with_fading(self, differentiate: Differentiate, batch: Observations, coefficients: Tensor) -> list[Tensor]:
        # Pyro's validation would turn a diverged run into a traceback, before the loop can explain it.
        with pyro.validation_enabled(False):
            loss, *gradients = differentiate(batch, coefficients, self.weights)
            by_weight = dict(zip(self.weights, gradients))
            if self.guide_weights:
                with evaluating(self.vae):  # faded copies must not reach a batch norm's running statistics
                    _, *extras = differentiate(self._faded(batch), coefficients, self.guide_weights)
                for weight, extra in zip(self.guide_weights, extras):
                    by_weight[weight] = by_weight[weight] + coefficients[3] * extra
        return [loss, *by_weight.values()]

    def _faded(self, batch: Observations) -> Observations:
        """Only the values fade. Each copy keeps its mask and its covariates, but a blank has no label."""
        some = batch[: max(1, round(self.fading * len(batch)))]
        x, one_each = some.values, (len(some),) + (1,) * (some.values.dim() - 1)
        faded = self.background + FAINTEST ** torch.rand(one_each, device=x.device) * (x - self.background)
        if isinstance(likelihood := self.vae.parts.likelihood, AddedNoise):
            # Half get noise, up to the model's own: a pattern of mere noise must be explained away too.
            share_of_sigma = (2 * torch.rand(one_each, device=x.device) - 1).clamp(min=0)
            faded = faded + share_of_sigma * likelihood.sigma.detach() * torch.randn_like(x)
        return replace(some, values=faded, labels=None)

    def _by_terms(self, batch: Observations, coefficients: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
        beta_z, beta_s, per_observation = coefficients[:3].unbind()
        terms = loss_terms(self.vae, batch.values, beta_z, beta_s, **batch.keywords)
        loss = per_observation * torch.stack([term.sum() for term in terms.values()]).sum()
        with torch.autocast(loss.device.type, enabled=False):
            return [loss.detach(), *torch.autograd.grad(loss, weights, materialize_grads=True)]

    def _by_pyro(self, batch: Observations, coefficients: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
        beta_z, beta_s, per_observation = coefficients[:3].unbind()
        self.vae.zero_grad()
        loss = self.elbo.loss_and_grads(self.vae.model, self.vae.guide, batch.values, beta_z, beta_s, **batch.keywords)
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        self.vae.zero_grad()
        return [per_observation * total for total in (loss, *gradients)]
