"""How well the model fits held-out images."""

import pandas as pd
import torch
import xarray as xr

from pyro_eavae.analysis.arrays import labelled, standard_error
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.data.images import batches
from pyro_eavae.devices import seeded
from pyro_eavae.models.elbo import sampled_losses
from pyro_eavae.models.program import Program


@torch.no_grad()
def training_record(probe: Probe, metrics: pd.DataFrame) -> xr.Dataset:
    """The training curves, and the test images' −ELBO at β = 1."""
    with seeded(0):
        program = Program(probe.vae, probe.x[:1])
        losses = torch.cat([sampled_losses(program.on(x)).cpu() for x in batches(probe.x)])
    sites = ["z", *probe.vae.scale.sites]
    return xr.Dataset(
        {
            "loss": labelled(metrics[["train_loss", "val_loss"]].T, "loss (nats per image)", "split", "step"),
            "kl": labelled(metrics[[f"kl_{site}" for site in sites]].T, "validation KL (nats)", "latent", "step"),
            "beta": labelled(metrics[[f"beta_{site}" for site in sites]].T, "KL weight β", "latent", "step"),
            "negative_elbo": labelled(losses.mean(), "test −ELBO (nats per image)"),
            "negative_elbo_error": labelled(standard_error(losses), "its standard error"),
            "negative_elbo_per_pixel": labelled(losses.mean() / probe.x[0].numel(), "test −ELBO (nats per pixel)"),
            "validation_loss": labelled(metrics["val_loss"].min(), "validation loss at the final βs (nats per image)"),
            "best_step": labelled(metrics["step"][metrics["val_loss"].idxmin()], "step of the kept weights"),
            "seconds": labelled(metrics["seconds"].iloc[-1], "seconds of SVI"),
        },
        {"step": labelled(metrics["step"], "step", "step"), "split": ["training", "validation"], "latent": sites},
    )
