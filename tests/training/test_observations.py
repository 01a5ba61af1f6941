"""Fading, covariates and vectors in training."""

from dataclasses import replace

import pytest
import torch
from helpers import random_data

import pyro_eavae as ea
from pyro_eavae.training.objective import Objective
from pyro_eavae.training.planning import make_plan
from pyro_eavae.training.traced import TracedGradients


def planted(kind, shape=(8,), count=400):
    """Observations whose mean follows a covariate: one of three classes, or two numbers."""
    generator = torch.Generator().manual_seed(0)
    classes, numbers = torch.arange(count) % 3, torch.randn(count, 2, generator=generator)
    regressors = torch.eye(3)[classes] if kind == "classes" else numbers
    effects = torch.randn(regressors.shape[1], *shape, generator=generator)
    x = torch.tensordot(regressors, effects, 1) + 0.3 * torch.randn(count, *shape, generator=generator)
    covariates = (classes if kind == "classes" else numbers).split([300, 50, 50])
    return ea.Data(*x.split([300, 50, 50]), covariates=dict(zip(("train", "val", "test"), covariates)))


@pytest.mark.parametrize("model", ["lognormal-normal", "vae-normal"])
def test_faded_images_teach_the_guide_and_never_the_model(model):
    data = random_data((1, 8, 8))
    vae, batch, results = ea.build(model, data), data.observations("train", slice(8)), []
    assert make_plan(vae, data).fading > 0
    for fading in (0.0, 0.5):
        torch.manual_seed(0)
        results.append(Objective(vae, batch, fading)(batch, torch.tensor([1, 1, 1 / 8, 1])))
    (loss, *plain), (same_loss, *with_faded) = results
    assert loss == same_loss
    changed = {name for (name, _), *pair in zip(vae.named_parameters(), plain, with_faded) if not torch.equal(*pair)}
    assert changed == {name for name, _ in vae.named_parameters() if name.startswith("encoder")}


@pytest.mark.parametrize(("kind", "shape"), [("classes", (8,)), ("numbers", (8,)), ("classes", (1, 4, 4))])
def test_the_graph_reads_each_batchs_covariates(kind, shape):
    data = planted(kind, shape)
    first, second = data.observations("train", slice(16)), data.observations("train", slice(16, 32))
    objective = Objective(ea.build("gamma-laplace", data), first, fading=0.25)
    traced, results = TracedGradients(objective, first), []
    assert traced.replay
    for gradients in (traced, objective.stock):
        torch.manual_seed(0)
        results.append(gradients(second, torch.tensor([0.5, 2, 1 / 16, 1])))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(("shape", "likelihood"), [((8,), "structured"), ((1, 4, 4), "normal")])
def test_the_graph_leaves_out_each_batchs_missing_values(shape, likelihood):
    x = torch.randn(120, *shape)
    data = ea.Data(*x.masked_fill(torch.rand_like(x) < 0.2, torch.nan).split(40))
    first, second = data.observations("train", slice(16)), data.observations("train", slice(16, 32))
    objective = Objective(ea.build("gamma-laplace", data, latents=3, likelihood=likelihood), first, fading=0.25)
    traced, results = TracedGradients(objective, first), []
    assert traced.replay
    wild = replace(second, values=second.values.nan_to_num(1e3))
    for gradients, batch in ((traced, second), (objective.stock, second), (traced, wild)):
        torch.manual_seed(0)
        results.append(list(gradients(batch, torch.tensor([0.5, 2, 1 / 16, 1]))))
    torch.testing.assert_close(results[:2], results[1:], rtol=1e-3, atol=1e-2)


def test_validation_counts_only_the_values_that_were_seen():
    x = torch.randn(300, 8)
    holed = x.clone()
    holed[200:250, :4] = torch.nan

    def reconstruction(values):
        data = ea.Data(*values.split([200, 50, 50]))
        run = ea.fit(ea.build("vae-normal", data, latents=1, sigma=1.0), data, steps=2, detector=False)
        return run.metrics["reconstruction"][0]

    assert reconstruction(holed) == pytest.approx(reconstruction(x) / 2, rel=0.15)


def test_covariates_are_never_faded(monkeypatch):
    data, seen = planted("numbers"), []
    vae, batch = ea.build("gamma-laplace", data), data.observations("train", slice(8))
    objective, guide = Objective(vae, batch, fading=0.5), vae.guide
    monkeypatch.setattr(
        type(vae), "guide", lambda _, x, *betas, **known: seen.append((x, known)) or guide(x, *betas, **known)
    )
    objective(batch, torch.ones(4))
    _, (faded, known) = seen
    assert not faded.allclose(batch.values[:4])
    assert known["covariates"].equal(batch.covariates[:4])


def test_training_keeps_each_covariate_with_its_vector():
    data = planted("classes")
    shuffled = {split: classes[torch.randperm(len(classes))] for split, classes in data.covariates.items()}
    unrelated = ea.Data(data.train, data.val, data.test, covariates=shuffled)
    right, wrong = (
        ea.fit(ea.build("vae-normal", each, latents=1, sigma=0.3), each, steps=60, detector=False).metrics
        for each in (data, unrelated)
    )
    for column in ("train_loss", "val_loss"):
        assert right[column].iloc[-1] < wrong[column].iloc[-1] - 3


def test_vectors_get_a_linear_decoder_and_no_fading():
    data = planted("classes")
    vae = ea.build("gamma-laplace", data)
    assert (vae.architecture.network, vae.architecture.units, make_plan(vae, data).fading) == ("dense", 4, 0)
    for options, words in (({"network": "conv"}, "needs images"), ({"preset": "paper"}, "is for images")):
        with pytest.raises(ea.EavaeError, match=words):
            ea.build("gamma-laplace", data, **options)
