"""Inference on a GPU, or on the pretend one: few operations, few waits for the host, and the CPU's results."""

import copy
import sys
from contextlib import contextmanager

import pytest
import torch
import xarray as xr
from helpers import random_data

import pyro_eavae as ea
from pyro_eavae.diagnostics.audit import AuditSettings, audit_guide
from pyro_eavae.experiments.evaluation import Evaluation

pretend = sys.modules.get("pretend_device")
DEVICE = torch.device("pretend" if pretend else "cuda", 0) if pretend or torch.cuda.is_available() else None
pytestmark = pytest.mark.skipif(DEVICE is None, reason="needs a CUDA device")
counts = pytest.mark.skipif(not pretend, reason="only the pretend device counts")


def audit(vae, data, images=5, **settings):
    settings = AuditSettings(**{"images": images, "draws": 4, "chains": 2, "nuts_images": 0} | settings)
    return audit_guide(Evaluation(vae, data), data.observations("test"), settings)


JOBS = {
    "refine": lambda vae, data, count: vae.posterior(data.test[:count], refine=True).z_mean,
    "evidence": lambda vae, data, count: ea.log_likelihood(vae, data.test[:count], temperatures=2),
    "audit": lambda vae, data, count: torch.tensor(audit(vae, data, count)["elbo_gap"].values),
}


def linear(data):
    """Its posterior is Normal, so every observation takes the same number of steps, and rounding does not grow."""
    return ea.build("vae-normal", data, network="dense", encoder="mean-field", hidden=(4,), latents=4, sigma=1.0)


@counts
@pytest.mark.parametrize("job", JOBS)
def test_many_large_observations_cost_no_more_launches_or_waits_than_a_few(job):
    data = random_data((1, 24, 24), count=256)
    vae = linear(data).to(DEVICE)
    JOBS[job](vae, data, 5)  # the first call reads the sites
    costs = []
    for count in (5, 128):
        with pretend.counting() as cost:
            JOBS[job](vae, data, count)
        costs.append(cost)
    few, many = costs
    assert many.operations < 1.2 * few.operations
    assert len(many.waits) <= len(few.waits) + 4


@counts
@pytest.mark.parametrize("mask", [None, torch.arange(6) > 0])
def test_the_host_does_not_wait_for_any_step_of_annealing(tiny, mask):
    vae, waits = linear(tiny).to(DEVICE), []
    for temperatures in (1, 1, 3):
        with pretend.counting() as cost:
            ea.evidence(vae, tiny.test[:2], temperatures, mask=mask)
        waits.append(len(cost.waits))
    assert waits[2] == waits[1]


@counts
def test_a_second_posterior_copies_no_weights_to_the_host(tiny):
    vae = ea.build("gamma-laplace", tiny, latents=5).to(DEVICE)
    vae.queries.mark_guide(True)
    vae.posterior(tiny.test[:2])
    with pretend.counting() as cost:
        vae.posterior(tiny.test[:2]).sample(1)
    assert 0 < cost.bytes_to_host < vae.decoder.weight.nbytes


@contextmanager
def short_of_memory():
    if not pretend:
        pytest.skip("only the pretend device runs out of memory on request")
    with pretend.out_of_memory(above=100_000) as shortage:
        yield
    assert shortage.raised


@contextmanager
def as_the_default():
    torch.set_default_device(DEVICE)
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("setting", [short_of_memory, as_the_default])
@pytest.mark.parametrize("job", ["refine", "evidence"])
def test_the_results_are_the_cpus(job, setting):
    data = random_data((1, 16, 16), count=40)
    vae = linear(data)
    on_device, expected = copy.deepcopy(vae).to(DEVICE), JOBS[job](vae, data, 10)
    with setting():
        found = JOBS[job](on_device, data, 10)
    assert found == pytest.approx(expected, abs=2e-3)


@counts
def test_an_audit_short_of_memory_gives_the_cpus_figures():
    data = random_data((1, 4, 4), count=40)
    vae = linear(data)
    on_device, expected = copy.deepcopy(vae).to(DEVICE), audit(vae, data, 10, nuts_images=1)
    with short_of_memory():
        found = audit(on_device, data, 10, nuts_images=1)
    figures = ["z_coverage_90", "z_sd_ratio", "elbo_gap", "ranks"]
    xr.testing.assert_allclose(found[figures], expected[figures], rtol=0.01, atol=0.01)
