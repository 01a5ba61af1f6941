import os
import subprocess
import sys

import pyro.distributions as dist
import pytest
import torch
from helpers import COMMAND, REPOSITORY
from pyro.infer import TraceMeanField_ELBO
from torch import nn

import pyro_eavae as ea
from pyro_eavae.observations import Observations
from pyro_eavae.training.objective import Objective
from pyro_eavae.training.traced import TracedGradients, trace

pytestmark = pytest.mark.filterwarnings("ignore:.*no closed form")
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--standalone",
    "--local-addr=127.0.0.1",
]


def traced_step(vae, x, bf16=False, compiled=False):
    return TracedGradients(Objective(vae, Observations(x), bf16=bf16), Observations(x), compiled)


def assert_equals_stock(vae, traced, x, tolerance=1e-4):
    """While β anneals and the weights move."""
    size = len(x)
    for seed, (beta_z, beta_s) in enumerate([(0.1, 9.0), (0.6, 2.0)]):
        torch.manual_seed(seed)
        loss, *gradients = traced(Observations(x.flip(0)), torch.tensor([beta_z, beta_s, 1 / size, 1]))
        torch.manual_seed(seed)
        vae.zero_grad()
        stock = TraceMeanField_ELBO().loss_and_grads(vae.model, vae.guide, x.flip(0), beta_z, beta_s)
        assert loss.item() == pytest.approx(stock / size, rel=tolerance)
        for parameter, gradient in zip(vae.parameters(), gradients, strict=True):
            assert (gradient - parameter.grad / size).norm() <= 10 * tolerance * parameter.grad.norm() / size + 1e-6
            parameter.data += 0.01 * torch.randn_like(parameter)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gamma-laplace", {}),
        ("softlaplace-laplace", {"encoder": "mean-field"}),
        ("lognormal-normal", {"network": "conv", "learn_sigma": True, "scale_branch": True}),
        ("vae-normal", {}),
        ("gamma-laplace", {"scale_prior": dist.Weibull(1.0, 1.5), "latent_prior": dist.StudentT(4.0)}),
    ],
)
def test_the_graph_equals_stock_pyro(tiny, name, options):
    vae, x = ea.build(name, tiny, **options), tiny.train[:16]
    traced = traced_step(vae, x)
    assert traced.replay is not None
    assert_equals_stock(vae, traced, x)


@pytest.mark.slow
def test_the_compiled_graph_equals_stock_pyro(tiny):
    vae, x = ea.build("gamma-laplace", tiny), tiny.train[:16]
    traced = traced_step(vae, x, compiled=True)
    for weight in vae.parameters():  # the compiler must not have taken them for constants
        weight.data += 0.05 * torch.randn_like(weight)
    assert_equals_stock(vae, traced, x.flip(0))


@pytest.mark.slow
def test_a_users_compiled_step_follows_and_updates_its_buffers(tiny):
    decoder = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 36), nn.Unflatten(1, tiny.shape))
    vae, x = ea.build("vae-normal", tiny, decoder=decoder, latents=3, hidden=(4,)).train(), tiny.train[:16]
    traced = traced_step(vae, x, compiled=True)
    assert decoder[0].num_batches_tracked == 0
    vae.likelihood.log_sigma += 0.5
    traced.verify(Observations(tiny.train[16:32]))  # it would warn
    traced(Observations(x), torch.ones(4))
    assert decoder[0].num_batches_tracked == 1


def test_tracing_changes_no_number_and_no_input():
    def program(x, weight):
        shared = x * weight
        counts = (x > 0).long() * 3
        constant = torch.tensor([1.0, 2.0, 3.0]).mul_(2)
        widened = (weight * 2 + 1) / x
        return [
            (shared + 1) * 0.1 - shared,
            shared[0] / 7,
            counts / 2,
            constant + weight,
            widened,
            (x - 1).double() * 0.1,
            torch.div(x.view(4, 3), 2, rounding_mode="floor").sub(x, alpha=2),
            x.t().unsqueeze(0).expand(2, 3, 4).sum((0, 2), keepdim=True, dtype=torch.float64).sum(),
            2**x + x**2 + x.abs() ** weight + (x < weight),
            x[:1, None].squeeze((0, 1)) + x[:1].squeeze(0) + x[:1].squeeze() + x.mm(x[:3]),
            x.view(torch.int32).sum(None),
            x.clamp(max=0.5).clamp(min=weight).lerp(x.abs().sqrt().log(), 0.3).neg().exp().reciprocal(),
            torch.addcmul(x.new_full((), 2.0), x, x.sign(), value=-3),
        ]

    x, weight = torch.randn(4, 3), torch.randn(3)
    graph, captured = trace(lambda: program(x, weight), [x])
    for other in torch.randn(2, 4, 3):
        weight += 1
        expected, before = program(other, weight), other.clone()
        torch.testing.assert_close(graph(*captured, other), expected, rtol=0, atol=0)
        assert other.equal(before)


@pytest.mark.slow
def test_a_short_run_never_imports_the_compiler():
    program = """
import sys, torch, pyro_eavae as ea
data = ea.Data(*torch.randn(3, 100, 8))
ea.fit(ea.build("gamma-laplace", data), data, steps=60, detector=False)
assert "torch._dynamo" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("network", ["dense", "conv"])
def test_bf16_stays_inside_the_networks_and_nothing_waits_for_the_host(tiny, network):
    vae, x = ea.build("gamma-laplace", tiny, network=network), tiny.train[:64]
    weights, results = torch.tensor([1, 1, 1 / 64, 1]), []
    for bf16 in (False, True):
        traced = traced_step(vae, x, bf16=bf16)
        torch.manual_seed(0)
        with torch.profiler.profile() as profile:
            results.append(torch.cat([value.flatten() for value in traced(Observations(x), weights)]))
        assert "aten::_local_scalar_dense" not in {event.key for event in profile.key_averages()}
    exact, rounded = results
    assert rounded.dtype == torch.float32
    assert rounded[0] != exact[0]
    assert rounded[0].item() == pytest.approx(exact[0].item(), rel=0.01)
    assert torch.cosine_similarity(rounded[1:], exact[1:], 0) > 0.99


def test_a_prior_that_branches_on_its_data_still_trains_correctly(tiny):
    class Branching(dist.Weibull):
        def expand(self, batch_shape, _instance=None):
            return Branching(self.scale.expand(batch_shape), self.concentration.expand(batch_shape))

        def log_prob(self, value):
            return super().log_prob(value) * (1 if value.sum() > 3 else 2)

    vae, x = ea.build("gamma-laplace", tiny, scale_prior=Branching(1.0, 2.0)), tiny.train[:16]
    with pytest.warns(ea.EavaeWarning, match="cannot be traced"):
        traced = traced_step(vae, x)
    assert_equals_stock(vae, traced, x)


def test_operations_that_write_into_a_given_tensor_are_traced(tiny):
    layer = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(8, tiny.train[0].numel()))
    vae = ea.build(
        "gamma-laplace", tiny, latents=9, decoder=torch.nn.Sequential(layer, torch.nn.Unflatten(1, tiny.shape))
    )
    assert traced_step(vae, tiny.train[:16]).replay is not None


@pytest.mark.slow
def test_without_a_compiler_training_works_and_says_so(tmp_path):
    environment = os.environ | {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    program = """
import torch, pyro_eavae as ea
data = ea.Data(*torch.randn(3, 100, 8))
vae = ea.build("vae-normal", data, encoder="mean-field")
run = ea.fit(vae, data, steps=5000, check_every=5, callback=lambda _: True, detector=False)
assert run.metrics["step"].tolist() == [5]
"""
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "could not be compiled" in result.stderr
    assert "slower" in result.stderr


@pytest.mark.slow
def test_two_processes_match_one_processes_gradient(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "tests"), prepend=os.pathsep)
    result = subprocess.run(
        [*TORCHRUN, REPOSITORY / "tests" / "training" / "two_processes.py"], capture_output=True, text=True, timeout=300
    )
    assert result.stdout.count("gradients match") == 2, result.stderr


@pytest.mark.slow
def test_torchrun_has_one_writer_and_resumes(tiny, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pyro_eavae.training.loop._is_done", lambda _, state: state.step >= 20 and stop())
        ea.fit(ea.build("gamma-laplace", tiny), tiny, steps=60, batch_size=799, out="run")  # a last batch of one
    command = [*TORCHRUN, COMMAND[1], "svi", "--resume", "--out", "run", "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Report:") == 1
    assert ea.load("run").metrics["step"].tolist() == [20, 40, 60]
