"""Keep a linear decoder's spare units silent.

The warm start leaves the units beyond the images' rank almost silent. Adam's first steps are far longer than their
filters, and would turn them all the same way. The conditional encoder takes filters to be orthogonal, so they would
all draw the same pattern at once. With hundreds of them, training does not recover from that.
"""

from torch import Tensor

from pyro_eavae.models.modes import evaluating
from pyro_eavae.models.prior_facts import prior_variance
from pyro_eavae.models.vae import EAVAE

SILENT = 0.01  # of what the strongest unit adds to an image


def gradient_masks(vae: EAVAE) -> dict[str, Tensor]:
    """By a weight's name, what to multiply its gradient by. It follows from the weights, so a resumed run agrees."""
    if vae.architecture.encoder != "conditional":
        return {}
    with evaluating(vae):
        variances, _ = prior_variance(vae.latent.typical())
    lengths = vae.decoder.get_parameter("weight").detach().norm(dim=0)
    strengths = lengths * variances.sqrt().to(lengths)
    return {"decoder.weight": (strengths >= SILENT * strengths.max()).to(lengths)}
