"""`analyze` and a run's own report, on models and data that are not the paper's."""

import pyro.distributions as dist
import pytest
import torch
from helpers import linear_model, scale_mixture_truth

import pyro_eavae as ea
from pyro_eavae.api.analyze import run_report
from pyro_eavae.experiments.contrast import INTERVALS, scale_response
from pyro_eavae.experiments.evaluation import Evaluation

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


@pytest.mark.usefixtures("short_loops")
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
    assert [section.name for section in report.sections] == ["first-look", "contrast", "filters", "scale", "training"]
    assert report["first-look"].results[run.name]["pictures"].shape[2:] == data.shape
    assert report["first-look"].images
    assert "guide check" in str(report)
    skipped = "\n".join(ea.analyze(run).skipped)
    reason = "a model without covariates" if kind.startswith("images") else "pictures"
    for name in ("average", "morphing", "corruption", "domains", "latent-maps", "classifier", "gratings"):
        assert f"({name}) needs {reason}" in skipped


def test_a_misspelt_substitute_is_refused():
    with pytest.raises(ValueError, match="only chestmnist"):
        ea.analyze(ea.fit(*linear_model(), **STILL), substitutes={"chest": "x-rays.npz"})


def test_saving_a_report_again_writes_what_is_missing():
    report = ea.Report("A title", [], [])
    results = report.save("out").with_name("results.json")
    results.unlink()
    report.save("out")
    assert results.is_file()
