import pytest
import torch
from helpers import TINY

import pyro_eavae as ea
from pyro_eavae.training.objective import Objective
from pyro_eavae.training.tuned import TunedGradients

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("network", ["dense", "conv"])
def test_the_cuda_graph_follows_its_inputs_and_never_waits(tiny, network, compiled):
    vae, x = ea.build("gamma-laplace", tiny, network=network).cuda(), tiny.train[:512].cuda()
    tuned = TunedGradients(Objective(vae, x[:256]), x[:256], bf16=False, compiled=compiled)
    weights = torch.tensor([0.3, 5, 1 / 256, 1], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        replayed = torch.stack([tuned(x[256:], weights)[0].clone() for _ in range(200)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    eager = torch.stack([tuned.eager(x[256:], weights)[0] for _ in range(200)])
    assert replayed.std() > 0
    assert (replayed.mean() - eager.mean()).abs() < 0.5 * eager.std()


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_devices(tiny, first, second):
    run = ea.fit(ea.build("softlaplace-laplace", tiny), tiny, steps=100, out="run", device=first)
    x = tiny.test[:64]
    torch.testing.assert_close(
        ea.load("run", second).vae.posterior(x).width, run.vae.posterior(x).width, rtol=1e-3, atol=1e-4
    )


def test_every_command_runs_on_cuda(cli, folder, root, tmp_path):
    on_gpu = ("--device", "cuda")
    cli("svi", *TINY, "--steps", 100, "--out", "patches", *on_gpu)
    cli("svi", "--model", "lognormal-normal", "--data", folder, "--steps", 100, "--out", "own", *on_gpu)
    for run in ("patches", "own"):
        cli("analyze", run, *on_gpu)
        cli("sample", run, *on_gpu)
        cli("ppc", run, "--images", 8, "--replicates", 8, *on_gpu)
        cli("audit", run, "--images", 5, "--draws", 20, *on_gpu)
        assert "Scored" in cli("score", run, folder, "--out", "scores.csv", "--page", "page.html", *on_gpu)
        cli("encode", run, folder, "--out", "codes.npz", *on_gpu)
    cli("reproduce", "--only", "cmnist-3d", "--steps", 20, "--data-root", root, *on_gpu)
