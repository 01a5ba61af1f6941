"""These need a CUDA device. test_devices.py also runs them on a pretend one."""

import json
import shutil
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import own_code
import pandas as pd
import pyro.distributions as dist
import pytest
import skimage.data
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves

import pyro_eavae as ea
from pyro_eavae.devices import seeded
from pyro_eavae.observations import Observations
from pyro_eavae.training.compiled import as_cuda_graph
from pyro_eavae.training.objective import Objective
from pyro_eavae.training.traced import TracedGradients

pretend = sys.modules.get("pretend_device")
DEVICE = "pretend" if pretend else "cuda"
ON_DEVICE = ("--device", DEVICE)
pytestmark = [
    pytest.mark.skipif(not (pretend or torch.cuda.is_available()), reason="needs a CUDA device"),
    pytest.mark.usefixtures("no_figures"),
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


if not pretend:

    def test_training_goes_on_after_a_capture_that_fails():
        def waits(x):
            return [x * torch.rand_like(x).sum().item()]

        x = torch.ones(2, device=DEVICE)
        with pytest.warns(ea.EavaeWarning, match="could not be captured"):
            function = as_cuda_graph(waits, [x])
        with seeded(0):
            assert function(x)[0].min() > 0
        assert torch.cuda.current_stream() == torch.cuda.default_stream()

else:

    @pytest.mark.parametrize("form", ["tensors", "lazy", "missing values"])
    def test_further_steps_between_validations_add_no_wait_and_no_run_of_the_program(form, monkeypatch):
        x = torch.randn(90, 1, 4, 4) if form == "lazy" else torch.randn(90, 6)
        if form == "missing values":
            x[::3, 2] = torch.nan
        train = torch.utils.data.TensorDataset(x[:50]) if form == "lazy" else x[:50]
        data, runs, guide = ea.Data(train, x[50:70], x[70:]), [], ea.EAVAE.s_guide
        monkeypatch.setattr(ea.EAVAE, "s_guide", lambda *given: runs.append(1) or guide(*given))

        def cost_of_a_round(steps):
            marks, vae = [], ea.build("lognormal-normal", data, latents=3, hidden=(4,))
            plan = {"steps": 2 * steps, "check_every": steps, "batch_size": 16, "warm_start": False}
            with pretend.counting() as counts:
                ea.fit(
                    vae, data, detector=False, callback=lambda _: marks.append((len(counts.waits), len(runs))), **plan
                )
            return np.diff(marks, axis=0).tolist()

        assert cost_of_a_round(9) == cost_of_a_round(1)  # nine steps pass the ends of two epochs

    def test_scoring_takes_all_rows_at_once_and_fewer_if_memory_runs_out():
        data = own_code.images()
        run = ea.fit(ea.build("lognormal-normal", data, hidden=(4,), latents=3), data, steps=1)
        x, costs = torch.rand(256, *data.shape), []
        for rows in (1, 16, 256):
            with pretend.counting() as counts:
                whole = ea.score(run, x[:rows])
            costs.append((counts.operations, len(counts.waits)))
        assert costs[1] == costs[2]
        with pretend.out_of_memory(above=counts.largest // 3) as shortage:
            pd.testing.assert_frame_equal(ea.score(run, x), whole, rtol=1e-3, atol=1e-3)
        assert shortage.raised


@pytest.mark.parametrize(("first", "second"), [(DEVICE, "cpu"), ("cpu", DEVICE)])
def test_a_run_moves_between_devices(tiny, first, second):
    run = ea.fit(ea.build("softlaplace-laplace", tiny), tiny, steps=5, out="run", device=first)
    x = tiny.test[:64]
    torch.testing.assert_close(
        *(vae.posterior(x, refine=False).width for vae in (ea.load("run", second).vae, run.vae)), rtol=1e-3, atol=1e-4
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
    for q in (run.vae.posterior(x[:2], mask=seen, refine=False), run.vae.posterior(x[:2], mask=seen, refine=True)):
        assert q.z_mean.device == x.device
    assert run.vae.reconstruct(x, refine=False).device == run.vae.decode(q.z_mean, q.s_mean).device == x.device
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
def test_the_commands_give_the_cpus_results(cli, folder, options, monkeypatch):
    with monkeypatch.context() as patch:  # the second command tests the report and the detector
        patch.setattr("pyro_eavae.cli.svi._report_on", lambda *_: None)
        cli("svi", *options, "--data", folder, "--steps", 3, "--no-detector", "--out", "first", *ON_DEVICE)
    cli("svi", "--init", "first", "--steps", 3, "--detector", "--out", "run", *ON_DEVICE)
    assert ea.load("run").settings.parent
    few = sorted(Path(folder, "class 0").iterdir())[:3]

    def results(device):
        out, on_it = Path(device), ("--device", device)
        cli("analyze", "run", "--only", "1,2,4,5,6,7,8,10,12", "--out", out / "analysis", *on_it)
        cli("sample", "run", "--out", out / "samples.png", *on_it)
        cli("score", "run", *few, "--out", out / "a.csv", "--page", out / "a.html", "--maps", out / "maps", *on_it)
        cli("encode", "run", few[0], "--out", out / "codes.npz", "--refine", *on_it)
        exact = [pd.read_csv(out / "a.csv")["outlier_score"], np.load(out / "codes.npz")["z_std"]]
        analysis = json.loads((out / "analysis" / "results.json").read_text())
        drawn = [np.asarray(Image.open(out / "samples.png")), [n for n in tree_leaves(analysis) if type(n) is float]]
        return exact + drawn if pretend else exact  # a real GPU has other random numbers

    assert_same(results(DEVICE), results("cpu"))


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert np.size(one)
        np.testing.assert_allclose(one, other, rtol=1e-2, atol=1e-2)


def numbers_of(report):
    arrays = [array for section in report.sections for each in section.results.values() for array in each.values()]
    return [array.values for array in arrays if array.dtype.kind == "f" and array.size]


SAMPLER = {"images": 5, "draws": 4, "chains": 2, "nuts_images": 0}
VERBS = {
    "posterior": lambda run, x: [run.vae.posterior(x[:4], refine=refine).z_std.cpu() for refine in (False, True)],
    "reconstruct": lambda run, x: [run.vae.reconstruct(x, refine=False).cpu()],
    "score": lambda run, x: [ea.score(run, x)["outlier_score"]],
    "encode": lambda run, x: [ea.encode(run, x, refine=False)["z_mean"]],
    "draws": lambda run, x: [run.vae.sample(3).cpu(), run.vae.posterior(x, refine=False).sample(3)["z"].cpu()],
    "impute": lambda run, x: [run.vae.impute(x[:2], mask=x[:2] > x[:2].median(), count=3).cpu()],
    "evidence": lambda run, x: [ea.log_likelihood(run.vae, x[:2], temperatures=2).cpu()],
    "ppc": lambda run, _: numbers_of(ea.ppc(run, images=4, replicates=4, temperatures=2)),
    "audit": lambda run, _: numbers_of(ea.audit(run, **SAMPLER)),
    "compare": lambda run, _: numbers_of(ea.compare({"a": run, "b": run}, images=8, temperatures=2)),
    "analyze": lambda run, _: numbers_of(ea.analyze(run, only=[2, 3])),
}
WITHOUT_CHANCE = ("posterior", "reconstruct", "score", "encode")


@contextmanager
def as_default_device():
    torch.set_default_device(DEVICE)
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.fixture(scope="module", params=[(1, 8, 8), (6,)], ids=["images", "vectors"])
def saved_run(request, tmp_path_factory):
    """A run that was made under Pyro's usual idiom, and its test split."""
    x, out = torch.rand(90, *request.param, generator=torch.Generator().manual_seed(0)), tmp_path_factory.mktemp("run")
    with as_default_device():
        data = ea.Data(*x.to(DEVICE).split([40, 10, 40]))
        vae = ea.build("lognormal-normal", data, latents=3, hidden=(4,), scale_prior=dist.LogNormal(0.0, 0.5))
        ea.fit(vae, data, steps=2, out=out, keep_data=True)
    return out, x[50:]


@pytest.mark.filterwarnings("ignore::pyro_eavae.errors.EavaeWarning")
@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_gives_the_cpus_results_under_a_default_device_and_short_of_memory(saved_run, verb):
    folder, x = saved_run

    def results(device, x):
        copy = shutil.copytree(folder, Path(tempfile.mkdtemp(dir="."), "run"))  # `compare` keeps its results there
        with seeded(0):
            return VERBS[verb](ea.load(copy, device), x)

    expected, on_device = results("cpu", x), x.to(DEVICE)
    with as_default_device(), pretend.counting() if pretend else nullcontext() as counts:
        found = results(DEVICE, on_device)
    if pretend or verb in WITHOUT_CHANCE:
        assert_same(found, expected)
    # Elsewhere the largest tensor is the weights or the result, which no smaller piece would spare.
    if pretend and x.dim() > 2 and verb not in ("draws", "analyze"):
        with pretend.out_of_memory(above=counts.largest - 1, times=1) as shortage:
            assert_same(results(DEVICE, x), expected)
        assert shortage.raised


@pytest.mark.filterwarnings("ignore::pyro_eavae.errors.EavaeWarning")
def test_a_run_on_the_device_restores():
    noisy = np.random.default_rng(0).normal(skimage.data.camera()[::6, ::6], 20)
    with as_default_device():
        (first,) = ea.restore([noisy], steps=3, out="out")
    (again,) = ea.restore([noisy], run=ea.load("out/run", DEVICE))
    assert again.mean == pytest.approx(first.mean, abs=0.5)


def test_the_reproduction_runs(cli, root):
    cli("reproduce", "--only", "cmnist-3d,8", "--steps", 2, "--data-root", root, "--out", "out", *ON_DEVICE)
    claims = json.loads(Path("out/results.json").read_text())["claims"]
    (claim,) = [claim for claim in claims if claim["verdict"] != "not run"]
    assert claim["experiment"] == 8
    assert [value > 0 for value in claim["by_seed"][0]] == [True, True]
