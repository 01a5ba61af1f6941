"""Missing pixels."""

from typing import TYPE_CHECKING, Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor
from torch.distributions import Distribution, Independent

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


@effectful(type="mask")
def mask_in_force(x: Tensor, mask: Any) -> Any:
    """The mask that was passed or, in a user's program that did not pass it on, the one that `Unseen` holds."""
    return mask


class Unseen(Messenger):
    """Applies a mask to a user's program, which need know nothing of masks."""

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self.mask = mask

    def _pyro_mask(self, message: dict[str, Any]) -> None:
        x, mask = message["args"]
        if mask is None and x.shape == self.mask.shape:
            message["value"] = self.mask

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        if message["name"] == "x":
            if message["value"].numel() != self.mask.numel():
                raise UsageError("A mask cannot apply to this model: its site 'x' does not hold the images' pixels.")
            message["fn"] = only_seen(message["fn"], self.mask.reshape(message["value"].shape))


def only_seen(images: Distribution, mask: Tensor) -> Distribution:
    """The distribution of images, with no density for the pixels that were not seen."""
    if isinstance(images, Independent):
        return dist.Independent(only_seen(images.base_dist, mask), images.reinterpreted_batch_ndims)
    if images.event_shape:
        raise UsageError(f"A mask cannot apply to this model: its {type(images).__name__} is not of single pixels.")
    return dist.MaskedDistribution(images, mask)


def without_unseen(likelihood: Likelihood, x: Tensor, mask: Any) -> tuple[Tensor, Tensor | None]:
    """The images with the background in place of what was not seen, since even a masked NaN spoils gradients."""
    mask = mask_in_force(x, mask)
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
