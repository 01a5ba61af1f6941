"""Does the posterior's uncertainty reach a classifier of draws of z? Experiment 9 of Catoni et al. (2024)."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import scipy.stats
import torch
import xarray as xr
from torch import Tensor, nn

from pyro_eavae.batching import batches, subsample, subsample_rows
from pyro_eavae.devices import seeded
from pyro_eavae.experiments.ambiguity import blend
from pyro_eavae.experiments.domains import domains_of
from pyro_eavae.experiments.evaluation import MOST_VALUES, Evaluation
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.results import LEAST_P_VALUE, Variables, curve_of_means, labelled

IMAGE_PAIRS, STEPS, DRAWS, IMAGES = 50, 11, 1000, 1000
EPOCHS_DRAWN_AT_ONCE = 50


class Schedule(NamedTuple):
    most_images: int
    epochs: int
    batch_size: int


SHORT = Schedule(most_images=10_000, epochs=100, batch_size=256)
AS_THE_AUTHORS = Schedule(most_images=48_000, epochs=1000, batch_size=1000)  # the paper gives no batch size


def classifier_entropy(evaluation: Evaluation) -> Variables:
    """The entropy, in nats, of the prediction averaged over draws of z: along blends, and on other domains."""
    assert evaluation.labels is not None
    vae, data = evaluation.vae, evaluation.data
    schedule = AS_THE_AUTHORS if vae.architecture.preset in ("long", "paper") else SHORT
    rows = subsample_rows(len(data.train), min(schedule.most_images, 2 * MOST_VALUES // evaluation.x[0].numel()))
    domains = domains_of(evaluation, IMAGES)
    shares = torch.linspace(0, 1, STEPS)
    with seeded(0):
        classifier = train_classifier(vae, data.train[rows], data.labels["train"][rows], schedule)
        # The same picks for every model, so that the test between twins is paired.
        picks = [evaluation.x[members][torch.arange(IMAGE_PAIRS) % members.sum()] for members in evaluation.classes]
        curves = []
        for first, second in combinations(picks, 2):
            blends = blend(first, second, shares).flatten(0, 1)
            curves.append(entropy(predict(classifier, vae, blends)).unflatten(0, (STEPS, -1)).T)
        along = torch.stack(curves).mean(0)  # the pairs of classes share their picks, so each pick counts once
        predictions = [predict(classifier, vae, x) for x in domains.values()]
    accuracy = (predictions[0].argmax(1) == subsample(evaluation.labels, IMAGES)).double().mean()
    return {
        **curve_of_means("entropy", "entropy of the prediction (nats)", "share", along.T),
        "summed_entropy": labelled(along.sum(1), "entropy summed along a blend", "pick"),
        "domain_entropy": labelled([float(entropy(p).mean()) for p in predictions], "entropy (nats)", "domain"),
        "mid_blend": labelled(along[:, STEPS // 2].mean(), "entropy halfway along a blend"),
        "accuracy": labelled(accuracy, "test accuracy"),
        "share": labelled(shares, "share of the second image", "share"),
        "domain": list(domains),
    }


def compare_entropy(eavae: xr.Dataset, twin: xr.Dataset) -> Variables:
    test = scipy.stats.ttest_rel(eavae["summed_entropy"], twin["summed_entropy"])
    return {
        "t": labelled(test.statistic, "paired t of the summed entropy"),
        "p": labelled(np.maximum(test.pvalue, LEAST_P_VALUE), "its p-value"),
    }


@torch.enable_grad()
def train_classifier(vae: EAVAE, x: Tensor, labels: Tensor, schedule: Schedule) -> nn.Module:
    """Two hidden layers of 50, trained on z drawn afresh for each epoch."""
    sizes = (vae.architecture.units, 50, 50, int(labels.max()) + 1)
    first, second, last = (nn.Linear(*pair) for pair in zip(sizes, sizes[1:]))
    classifier = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)
    optimiser = torch.optim.Adam(classifier.parameters(), 3e-3, fused=True)
    q = vae.posterior(x, refine=False)
    for epochs in torch.arange(schedule.epochs).split(EPOCHS_DRAWN_AT_ONCE):
        for z in q.sample(len(epochs))["z"]:
            for rows in torch.randperm(len(x)).split(schedule.batch_size):
                optimiser.zero_grad()
                nn.functional.cross_entropy(classifier(z[rows]), labels[rows]).backward()
                optimiser.step()
    return classifier


@torch.no_grad()
def predict(classifier: nn.Module, vae: EAVAE, x: Tensor) -> Tensor:
    draws = (vae.posterior(batch, refine=False).sample(DRAWS)["z"] for batch in batches(x, 64))
    return torch.cat([classifier(z).softmax(-1).mean(0) for z in draws])


def entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1)
