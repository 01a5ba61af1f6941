"""What must be true once a page of the manual has been followed, at the tests' small size.

Each function has the name of its page. It is given the page's variables, and all that the page printed.
"""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skimage.data
import torch
from helpers import same_weights
from PIL import Image

import pyro_eavae as ea


def results_in(folder):
    return json.loads(Path(folder, "results.json").read_text(encoding="utf-8"))["results"]


def tutorial(page, printed):
    scales, widths = np.array(re.findall(r"s = ([\d.]+), mean sd of z = ([\d.]+)", printed), float).T
    assert scales[0] > scales[1] > scales[2] and widths[0] < 0.8 < widths[2]
    blank = {name: result["blank"] for name, result in results_in("runs/photos")["contrast"].items()}
    assert blank["vae-laplace"] < 0.5 < 0.8 < blank["gamma-laplace"]
    assert results_in("runs/models")["ranking"]["all runs"]["seeds"] == [3, 3, 3]


def compare_priors(page, printed):
    assert page.report.table.groupby("name")["log_likelihood"].count().to_dict() == dict.fromkeys(page.variants, 3)
    assert len(set(results_in("runs/scales")["ranking"]["all runs"]["log_likelihood"])) == 3


def figures_and_tables(page, printed):
    assert str([section.name for section in page.checks.sections]) in page.text
    assert b"STIXGeneral" in (pdf := Path("two-panels.pdf").read_bytes()) and b"DejaVu" not in pdf
    assert page.left.lines[0].get_ydata() == pytest.approx(
        page.analysis["contrast"].results[page.run.name]["noise_variance"].values
    )
    assert page.right.patches and b"/Type3" not in pdf + Path("variance.pdf").read_bytes()
    assert f"{page.table['observed'].iloc[0]:.2f}" in Path("checks.tex").read_text(encoding="utf-8")


def uncertainty_in_a_decision(page, printed):
    results = page.results.set_index(["model", "pictures", "code"])
    assert (results.xs("clear", level="pictures")["accuracy"] > 0.7).all()  # chance is 0.2
    faded = results.xs("faded", level="pictures")["confidence"]
    doubt = faded.xs("mean", level="code") - faded.xs("draws", level="code")  # what the posterior's width adds
    assert doubt["lognormal-normal"] > 0.2 and doubt["vae-normal"] < 0.1
    assert page.p.columns.tolist() == [f"class {number}" for number in range(5)]
    assert page.p.mean().idxmax() == "class 0"  # the incoming pictures' own


def experiments(page, printed):
    variances = page.report["contrast"].results[page.run.name]["noise_variance"]
    assert variances[0] > 2 * variances[-1]


def reproduce(page, printed):
    assert list(results_in("runs/analyze-photos")) == ["contrast", "filters", "training"]


def posterior(page, printed):
    assert page.draws["s"].mean(0) == pytest.approx(page.q.mean["s"], rel=0.2)
    assert page.log_p.isfinite().all() and (page.error > 0).all()


def predictive_checks(page, printed):
    table = page.report["prior"].table.loc[page.run.name]
    rows = page.report["prior"].results[page.run.name]["image"].values.tolist()
    brightest = page.run.load_data().test[rows].amax((1, 2, 3))
    assert table.loc["brightest pixel", "observed"] == pytest.approx(brightest.mean().item())


def audit(page, printed):
    assert page.report.facts["verdict"] == "unknown"  # so few draws must vouch for nothing


def find_outliers(page, printed):
    saved = pd.read_csv("scores.csv")
    assert saved["p_value"].values == pytest.approx(page.scores["p_value"].values, rel=1e-4)
    assert len(saved) == len(list(Path("maps").glob("*.png"))) == len(list(Path("incoming").iterdir()))


def own_images(page, printed):
    assert len(page.pixels) == len(list(Path("incoming").iterdir())) and page.pixels.isfinite().all()


def own_parts(page, printed):
    assert page.replicates.shape == (10, *page.x.shape) and not torch.equal(page.replicates[0], page.x)
    assert page.z_mean.detach() == pytest.approx(page.vae.posterior(page.x, refine=False).z_mean, abs=1e-4)


def restore(page, printed):
    clean = skimage.data.camera()[100:196, 200:296].astype(float)
    before, after = (np.std(np.asarray(Image.open(f"{folder}/camera.png")) - clean) for folder in ("noisy", "clean"))
    assert after < 0.8 * before and page.result.sigma == pytest.approx(20, rel=0.2)


def resume_and_fine_tune(page, printed):
    assert same_weights(page.kept.vae, page.trial.vae) and not same_weights(page.tuned.vae, page.parent.vae)


def cluster(page, printed):
    assert [ea.load(run.path).settings.plan.seed for run in page.runs["gamma"]] == [0, 1]
