"""How well the model fits held-out data."""

import torch

from pyro_eavae.devices import seeded
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.infer.elbo import sampled_losses
from pyro_eavae.infer.traces import VectorisedProgram
from pyro_eavae.results import Variables, labelled, standard_error
from pyro_eavae.runs.run import Run

BATCH = 512


@torch.no_grad()
def training_record(run: Run) -> Variables:
    """The training curves, and the test set's −ELBO at β = 1. That is quick, so it always takes the full sample."""
    evaluation, metrics = Evaluation(run.vae, run.load_data()), run.metrics
    with seeded(0):
        batches = [evaluation.batch[rows] for rows in torch.arange(len(evaluation.batch)).split(BATCH)]
        losses = torch.cat([sampled_losses(VectorisedProgram(evaluation.vae, batch)).cpu() for batch in batches])
    sites = ["z", "s"] if evaluation.vae.scale.count else ["z"]
    return {
        "loss": labelled(metrics[["train_loss", "val_loss"]].T, "loss (nats per observation)", "split", "step"),
        "kl": labelled(metrics[[f"kl_{site}" for site in sites]].T, "validation KL (nats)", "latent", "step"),
        "beta": labelled(metrics[[f"beta_{site}" for site in sites]].T, "KL weight β", "latent", "step"),
        "negative_elbo": labelled(losses.mean(), "test −ELBO (nats per observation)"),
        "negative_elbo_error": labelled(standard_error(losses, evaluation.groups), "its standard error"),
        "per_dimension": labelled(losses.mean() / evaluation.x[0].numel(), "test −ELBO (nats per dimension)"),
        "best_step": labelled(metrics["step"][metrics["val_loss"].idxmin()], "step of the kept weights"),
        "seconds": labelled(metrics["seconds"].iloc[-1], "seconds of SVI"),
        "step": labelled(metrics["step"], "step", "step"),
        "split": ["training", "validation"],
        "latent": sites,
    }
