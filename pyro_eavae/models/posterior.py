"""What `infer/` finds, in the EA-VAE's own terms: the scale s and the latents z."""

from pyro_eavae.infer.posterior import Posterior as Posterior
from pyro_eavae.infer.posterior import explain as summarise_guide  # noqa: F401
from pyro_eavae.infer.posterior import posterior as posterior
from pyro_eavae.infer.predictive import decode as decode
