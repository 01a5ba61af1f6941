"""These need a CUDA device. test_devices.py also runs them on a pretend one."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import own_code
import pyro.distributions as dist
import pytest
import skimage.data
import torch

import pyro_eavae as ea
from pyro_eavae.devices import seeded
from pyro_eavae.observations import Observations
from pyro_eavae.training.objective import Objective
from pyro_eavae.training.traced import TracedGradients

pretend = sys.modules.get("pretend_device")
DEVICE = "pretend" if pretend else "cuda"
ON_DEVICE = ("--device", DEVICE)
pytestmark = [
    pytest.mark.skipif(not (pretend or torch.cuda.is_available()), reason="needs a CUDA device"),
    pytest.mark.usefixtures("no_figures", "short_loops"),
]


@contextmanager
def never_waiting():
    if pretend:
        with pretend.counting() as counts:
            yield
        if counts.waits:
            raise RuntimeError(f"called a synchronizing operation: {counts.waits}")
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("compiled", [False] if pretend else [False, True])
@pytest.mark.parametrize(("network", "fading"), [("dense", 0), ("conv", 0.25)])
def test_a_replayed_step_follows_its_inputs_and_weights_and_never_waits(tiny, network, fading, compiled):
    vae = ea.build("gamma-laplace", tiny, network=network).to(DEVICE)
    batches = [Observations(x.to(DEVICE)) for x in tiny.train[:128].split(32)]
    traced = TracedGradients(Objective(vae, batches[0], fading), batches[0], compiled)
    optimiser = torch.optim.Adam(traced.objective.weights, 1e-2)
    for number, x in enumerate(batches):
        coefficients = x.values.new_tensor([0.3 + number, 5, 1 / len(x), 1])
        with seeded(number), never_waiting():
            replayed = [each.clone() for each in traced(x, coefficients)]
        with seeded(number):
            stock = traced.objective.stock(x, coefficients)
        for found, right in zip(replayed, stock, strict=True):
            assert (found - right).norm() <= 1e-2 * right.norm() + 1e-5  # convolutions may train in TF32
        for weight, gradient in zip(traced.objective.weights, replayed[1:]):
            weight.grad = gradient
        optimiser.step()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda x: x + torch.ones(x.shape), "same device"),
        (lambda x: x.numpy(), "numpy"),
        (lambda x: x * x.sum().item(), "synchronizing"),
        (lambda x: x[x > 0], "synchronizing"),
        (lambda x: x + x.new_tensor([1.0, 2.0]), "synchronizing"),
    ],
)
def test_a_planted_fault_is_caught(fault, words):
    x = torch.ones(2, device=DEVICE)
    with pytest.raises((RuntimeError, TypeError), match=words), never_waiting():
        fault(x)


@pytest.mark.parametrize(("first", "second"), [(DEVICE, "cpu"), ("cpu", DEVICE)])
def test_a_run_moves_between_devices(tiny, first, second):
    run = ea.fit(ea.build("softlaplace-laplace", tiny), tiny, steps=5, out="run", device=first)
    x = tiny.test[:64]
    torch.testing.assert_close(
        ea.load("run", second).vae.posterior(x).width, run.vae.posterior(x).width, rtol=1e-3, atol=1e-4
    )


def test_inputs_may_be_on_the_device(tiny):
    x, labels = tiny.train[:64].to(DEVICE), (torch.arange(64) % 2).to(DEVICE)
    data = ea.Data(x, *tiny.train[64:192].to(DEVICE).split(64), labels=dict.fromkeys(("train", "val", "test"), labels))
    first = ea.build("gamma-laplace", data, network="dense").to(DEVICE)
    fixed = dist.Laplace(torch.zeros((), device=DEVICE), torch.ones((), device=DEVICE))
    second = ea.build("gamma-laplace", data, latents=5, scale_prior=first.scale_prior, latent_prior=fixed)
    run = ea.fit(second, data, steps=3, device=DEVICE)
    assert data.labels["test"].device.type == "cpu"
    seen = x[:2] > 0
    for q in (run.vae.posterior(x[:2], mask=seen), run.vae.posterior(x[:2], mask=seen, refine=True)):
        assert q.z_mean.device == x.device
    assert run.vae.reconstruct(x).device == run.vae.decode(q.z_mean, q.s_mean).device == x.device
    assert ea.log_likelihood(run.vae, x[:2], temperatures=2).isfinite().all()
    assert ea.score(run, x).equals(ea.score(run, x.cpu()))
    assert ea.outlier_metrics(labels[::2], labels[1::2])["auroc"] == 1


@pytest.mark.filterwarnings("ignore:.*no closed form")
@pytest.mark.parametrize("name", ["mixture prior", "module prior", "PyroModule prior", "networks", "from scratch"])
def test_own_parts_follow_their_model(name):
    data = own_code.images()
    ea.fit(own_code.build(data, **own_code.OPTIONS[name]()), data, steps=3, out="run", device=DEVICE)
    run = ea.load("run", DEVICE, into=own_code.build(data, **own_code.OPTIONS[name]()))
    assert run.vae.posterior(data.test[:2]).width.isfinite().all()


@pytest.mark.filterwarnings("ignore::pyro_eavae.errors.EavaeWarning")
@pytest.mark.parametrize(
    "options",
    [
        ("--model", "gamma-normal", "--size", 5, "--patches", "--patch-count", 500),
        ("--model", "lognormal-normal", "--size", 16, "--hidden", "4,4", "--latents", 3),
    ],
    ids=["patches", "images"],
)
def test_every_command_runs(cli, folder, options):
    cli("svi", *options, "--data", folder, "--steps", 3, "--out", "run", *ON_DEVICE)
    cli("svi", "--init", "run", "--steps", 3, "--out", "more", *ON_DEVICE)
    cli("analyze", "run", "--only", "1,2,3,4,5,6,7,8,10,12", *ON_DEVICE)
    cli("sample", "run", *ON_DEVICE)
    cli("ppc", "run", "--images", 4, "--replicates", 4, "--temperatures", 2, *ON_DEVICE)
    cli("audit", "run", "--images", 5, "--draws", 4, "--chains", 2, "--nuts-images", 0, *ON_DEVICE)
    few = sorted(Path(folder, "class 0").iterdir())[:3]
    assert "Scored 3" in cli("score", "run", *few, "--out", "a.csv", "--page", "a.html", "--maps", "maps", *ON_DEVICE)
    assert "Encoded 1" in cli("encode", "run", few[0], "--out", "codes.npz", "--refine", *ON_DEVICE)


@pytest.mark.filterwarnings("ignore::pyro_eavae.errors.EavaeWarning")
def test_a_run_on_the_device_restores():
    noisy = np.random.default_rng(0).normal(skimage.data.camera()[::6, ::6], 20)
    (first,) = ea.restore([noisy], steps=3, out="out")
    (again,) = ea.restore([noisy], run=ea.load("out/run", DEVICE))
    assert again.mean == pytest.approx(first.mean, abs=0.5)


def test_the_reproduction_runs(cli, root):
    cli("reproduce", "--only", "cmnist-3d,8", "--steps", 2, "--data-root", root, "--out", "out", *ON_DEVICE)
    claims = json.loads(Path("out/results.json").read_text())["claims"]
    (claim,) = [claim for claim in claims if claim["verdict"] != "not run"]
    assert claim["experiment"] == 8
    assert [value > 0 for value in claim["by_seed"][0]] == [True, True]
