"""`analyze` and a run's own report, on models and data that are not the paper's."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from helpers import linear_model, scale_mixture_truth

import pyro_eavae as ea
from pyro_eavae.api.analyze import run_report
from pyro_eavae.experiments.contrast import INTERVALS, scale_response
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.files import without_paths

SPLITS = ("train", "val", "test")
STILL = {"steps": 1, "learning_rate": 1e-9, "warm_start": False, "tuned": False, "detector": False}
pytestmark = pytest.mark.filterwarnings("ignore::pyro_eavae.errors.EavaeWarning")


class WidePrior(ea.EAVAE):
    def z_prior(self):
        return dist.Normal(0.0, 3.0).expand([self.architecture.units]).to_event(1)

    def z_guide(self, encoding, s):
        guide = super().z_guide(encoding, s)
        return dist.Normal(guide.mean, 1.5).to_event(1)


def test_variances_are_shares_of_the_prior_that_a_subclass_gives():
    vae, data = linear_model(model_class=WidePrior)
    (result,) = ea.analyze(ea.fit(vae, data, **STILL), only="contrast")["contrast"].results.values()
    assert result["blank"] == pytest.approx((1.5 / 3) ** 2, rel=0.05)


def test_the_intervals_of_s_are_the_true_posteriors_and_its_trend_the_guides():
    vae, data = linear_model("lognormal-normal")  # its guide of s is untrained, and so far off
    evaluation = Evaluation(vae, ea.Data(data.train, data.val, data.test[:INTERVALS]))
    result = scale_response(evaluation)
    mean, sd, _ = scale_mixture_truth(vae, evaluation.x[evaluation.contrast.argsort()])
    true_high = mean[:, -1] + 1.645 * sd[:, -1]
    assert (torch.tensor(result["s_high"].values).log() - true_high).abs().mean() < 0.1
    guide = vae.posterior(evaluation.x, refine=False)
    guides_high = guide.sample(1000)["s"].quantile(0.95, dim=0)[evaluation.contrast.argsort()]
    assert (guides_high.log() - true_high).abs().mean() > 0.2
    assert result["s_above_noise"] == pytest.approx(guide.s_mean[evaluation.contrast > 0.5].mean().item())


@pytest.mark.parametrize("kind", ["vectors", "counts with classes", "images with numbers"])
def test_vectors_counts_and_covariates_get_a_report(kind, request):
    gain, signal = torch.randn(3, 200, 1).exp(), torch.randn(3, 200, 2) @ torch.randn(2, 16)
    values, covariates, options = {
        "vectors": (gain * signal + 0.1 * torch.randn_like(signal), [], {}),
        "counts with classes": (
            torch.poisson(5 * gain * signal.sigmoid()),
            torch.randint(3, (3, 200)),
            {"likelihood": "poisson"},
        ),
        "images with numbers": (
            signal.sigmoid().unflatten(-1, (1, 4, 4)),
            torch.randn(3, 200, 2),
            {"network": "dense"},
        ),
    }[kind]
    data = ea.Data(*values, covariates=dict(zip(SPLITS, covariates)))
    run = ea.fit(ea.build("gamma-normal", data, latents=3, **options), data, steps=30, tuned=False, detector=False)
    report = run_report([run])
    assert [section.name for section in report.sections] == [
        "first-look",
        "hidden",
        "contrast",
        "filters",
        "scale",
        "training",
    ]
    assert report["first-look"].results[run.name]["pictures"].shape[2:] == data.shape
    assert report["first-look"].images
    assert "guide check" in str(report)
    skipped = "\n".join(ea.analyze(run).skipped)
    reason = "a model without covariates" if kind.startswith("images") else "pictures"
    for name in ("average", "morphing", "corruption", "domains", "latent-maps", "classifier", "gratings"):
        assert f"({name}) needs {reason}" in skipped


@pytest.mark.usefixtures("no_figures")
def test_a_users_program_is_described_by_its_trace():
    class Robust(ea.EAVAE):
        def x_given(self, z, s):
            return dist.StudentT(3.0, super().x_given(z, s).mean, 0.5).to_event(3)

    described = str(ea.analyze(ea.fit(*linear_model(model_class=Robust), **STILL), only="contrast"))
    assert "z ~ Normal (latent, size 3), x ~ StudentT (observed, size 9)" in described
    assert "Normal noise" not in described


@pytest.mark.usefixtures("no_figures")
def test_no_page_holds_a_path_of_the_users_machine(own_run, folder):
    ea.analyze(own_run, "out", only="average")
    assert all(
        str(folder.parent) not in Path("out", name).read_text("utf-8") for name in ("report.html", "results.json")
    )
    message = "It is not in /home/my data/sets/a.npz, nor in 'C:\\Users\\me\\b.npz'. Try 1/2 of it, or x / y."
    assert without_paths(message) == "It is not in a.npz, nor in 'b.npz'. Try 1/2 of it, or x / y."


@pytest.mark.parametrize("kind", ["missing", "sparse"])
def test_a_table_goes_through_every_report_with_its_column_names(kind):
    rng, names = np.random.default_rng(0), [f"gene {letter}" for letter in "abcdefgh"]
    table = pd.DataFrame(rng.poisson(np.exp(rng.normal(size=(400, 2)) @ rng.normal(0, 0.6, (2, 8)))), columns=names)
    if kind == "missing":
        data, options = ea.load_data((table * 10.0 ** np.arange(8)).mask(rng.random(table.shape) < 0.2)), {}
    else:
        data, options = ea.load_data(table.astype(pd.SparseDtype("f4", 0))), {"likelihood": "poisson"}
    run = ea.fit(ea.build("lognormal-normal", data, latents=3, **options), data, steps=30, tuned=False, detector=False)
    report, checks = run_report([run]), ea.ppc(run, images=40, replicates=10, temperatures=2)
    for figure in (report["filters"].figures["reconstructions"], checks["posterior"].figures["pictures"]):
        assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == names
    assert 0 < report["filters"].table["explained"].item() < 1
    assert np.isfinite(report["contrast"].results[run.name]["noise_variance"]).all()
    assert np.isfinite(checks["posterior"].table[["observed", "replicated"]]).all(axis=None)
    assert np.isfinite(ea.compare([run], images=8, temperatures=2).table["log_likelihood"]).all()


def test_a_misspelt_substitute_is_refused():
    with pytest.raises(ValueError, match="only chestmnist"):
        ea.analyze(ea.fit(*linear_model(), **STILL), substitutes={"chest": "x-rays.npz"})


def test_saving_a_report_again_writes_what_is_missing():
    report = ea.Report("A title", [], [])
    results = report.save("out").with_name("results.json")
    results.unlink()
    report.save("out")
    assert results.is_file()
