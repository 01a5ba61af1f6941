"""Missing pixels."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_eavae.errors import UsageError
from pyro_eavae.models.distributions import centre_of
from pyro_eavae.models.likelihoods import Likelihood
from pyro_eavae.models.modes import evaluating
from pyro_eavae.models.posterior import closed_form_moments

if TYPE_CHECKING:
    from pyro_eavae.models.vae import EAVAE

FILLING_ROUNDS = 10


def as_mask(mask: Any, shape: tuple[int, ...]) -> Tensor | None:
    """A user's mask, with the images' shape."""
    if mask is None:
        return None
    mask = torch.as_tensor(mask)
    if mask.dtype != torch.bool:
        raise UsageError(f"The mask must be boolean, True where a pixel was seen. This one holds {mask.dtype}.")
    try:
        return mask.expand(shape)
    except RuntimeError:
        raise UsageError(f"A mask of shape {tuple(mask.shape)} does not broadcast to images {tuple(shape)}.") from None


def without_unseen(likelihood: Likelihood, x: Tensor, mask: Any) -> tuple[Tensor, Tensor | None]:
    """The images with the background in place of what was not seen, since even a masked NaN spoils gradients."""
    masks = [each.to(x.device) for each in (as_mask(mask, x.shape), likelihood.seen(x)) if each is not None]
    if not masks:
        return x, None
    seen = masks[0] & masks[-1]
    return x.where(seen, likelihood.background), seen


@torch.no_grad()
def fill_holes(vae: "EAVAE", x: Tensor, mask: Tensor) -> Tensor:
    """Fill what was not seen from the image's own reconstruction, again and again: encoders learned on whole images."""
    level = (x * mask).sum((2, 3), keepdim=True) / mask.sum((2, 3), keepdim=True).clamp(min=1)
    x = x.where(mask | ~mask.any(3, keepdim=True).any(2, keepdim=True), level)
    with evaluating(vae):
        for _ in range(FILLING_ROUNDS):
            q = closed_form_moments(vae, vae.encoder(x))
            x = x.where(mask, centre_of(vae.x_given(q.z_mean, q.s_mean)))
    return x
