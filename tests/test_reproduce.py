import json
import shutil
from pathlib import Path

import pytest

import pyro_eavae as ea


@pytest.mark.slow
@pytest.mark.usefixtures("short_loops")
def test_the_whole_paper_runs_and_one_step_confirms_nothing(cli, root, monkeypatch):
    for name, value in {
        "analysis.normalisation.STEPS": 10,
        "analysis.classifier.DRAWS": 20,
        "analysis.gratings.UNITS": 4,
        "scoring.detector.FEWEST_FOR_FINE_STRUCTURE": 1000,
        "training.step.TunedGradients": lambda *_: None,  # recording a step takes longer than a few stock ones
        "workflow.launch.PATCH_OPTIONS": {"quick": {"size": 6, "patch_count": 1000}},
    }.items():
        monkeypatch.setattr(f"pyro_eavae.{name}", value)
    output = cli("reproduce", "--data-root", root, "--steps", 1, "--out", "out")
    results = json.loads(Path("out/results.json").read_text())
    assert "vanhateren stands in for the paper's patches" in output
    assert {row["experiment"] for row in results["claims"]} == set(range(1, 13))
    verdicts = {row["verdict"] for row in results["claims"]}
    assert {"not tested", "does not hold"} <= verdicts <= {"not tested", "does not hold", "cannot tell"}
    assert all(row["control"] == row["ours"] for row in results["claims"] if row["verdict"] == "not tested")
    assert all(row["ours"] for row in results["extras"] if row["study"] != "chestmnist-64")
    assert all(row["conditional_encoder"] for row in results["claims"] if row["study"] == "patches")
    assert ea.load("out/runs/quick/patches/gamma-laplace-seed0").vae.architecture.encoder == "mean-field"
    assert len(list(Path("out/runs/quick").glob("*/*"))) == 20


@pytest.mark.usefixtures("no_figures", "short_loops")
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
    assert "; mnist " in cli(*arguments).split("Estimated training still to do")[1].split("mnist: ")[0]
    monkeypatch.setattr("pyro_eavae.workflow.fitting.train", None)
    again = cli(*arguments)
    assert "Zenodo" in again
    assert "still to do: 00:00 in all." in again
    claims = json.loads(Path("runs/reproduction/results.json").read_text())["claims"]
    assert {(row["experiment"], row["study"]) for row in claims if row["verdict"] != "not run"} == {(4, "mnist")}
