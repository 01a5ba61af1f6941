import json
import shutil
from pathlib import Path

import pytest
import xarray as xr

import pyro_eavae as ea
from pyro_eavae.report.page import Report, Section
from pyro_eavae.reproduction.claims import CLAIMS
from pyro_eavae.reproduction.verdicts import judge


@pytest.mark.slow
def test_the_whole_paper_at_a_tiny_size(cli, root, monkeypatch):
    for name, value in {
        "analysis.normalisation.STEPS": 10,
        "analysis.classifier.DRAWS": 20,
        "analysis.probe.MOST_IMAGES": 100,
        "analysis.domains.SUMMARISED": 3,
        "scoring.detector.FIT_IMAGES": 100,
        "scoring.detector.CALIBRATION_IMAGES": 100,
        "training.warm_start.SWEEPS": 2,
        "workflow.launch.PATCH_OPTIONS": {"quick": {"size": 6, "patch_count": 1000}},
    }.items():
        monkeypatch.setattr(f"pyro_eavae.{name}", value)
    output = cli("reproduce", "--data-root", root, "--steps", 30, "--out", "out")
    results = json.loads(Path("out/results.json").read_text())
    assert "vanhateren stands in for the paper's patches" in output
    assert {row["experiment"] for row in results["claims"]} == set(range(1, 13))
    assert {row["verdict"] for row in results["claims"]} == {"holds", "does not hold"}
    assert all(row["conditional_encoder"] for row in results["claims"] if row["study"] == "patches")
    assert ea.load("out/runs/quick/patches/gamma-laplace-seed0").vae.architecture.encoder == "mean-field"
    assert len(list(Path("out/runs/quick").glob("*/*"))) == 20


def test_runs_are_reused_and_missing_data_is_not_run(cli, root, monkeypatch):
    shutil.copytree(root / "MNIST", "root/MNIST")
    arguments = [
        "reproduce",
        "--data-root",
        "root",
        "--steps",
        2,
        "--only",
        "mnist,patches,average,12",
        "--seeds",
        "3,",
    ]
    cli(*arguments)
    monkeypatch.setattr("pyro_eavae.workflow.fitting.train", None)
    assert "Zenodo" in cli(*arguments)
    claims = json.loads(Path("runs/reproduction/results.json").read_text())["claims"]
    assert [(row["experiment"], row["study"]) for row in claims if row["verdict"] != "not run"] == [(4, "mnist")]


@pytest.mark.parametrize(("shares", "verdict"), [([0.01, 0.9, 0.02], "holds"), ([0.01, 0.04, 0.05], "does not hold")])
def test_a_verdict_goes_by_the_median_seed(shares, verdict):
    def report(share):
        results = {
            "lognormal-normal": xr.Dataset({"share_wider": share}),
            "vae-normal": xr.Dataset({"share_wider": 0.5}),
        }
        return Report("", [], [Section("average", "", results)])

    claim = next(claim for claim in CLAIMS if (claim.experiment, claim.study) == (4, "mnist"))
    assert judge(claim, {"mnist": list(map(report, shares))}, "quick")["verdict"] == verdict
