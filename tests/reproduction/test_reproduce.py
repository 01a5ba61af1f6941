import json
import shutil
from pathlib import Path

import pytest

import pyro_eavae as ea
from pyro_eavae.report.section import Section


@pytest.fixture
def each_figure_once(monkeypatch):
    """The studies share their experiments, and drawing them all again would take most of the time."""
    drawn, files = set(), Section.files

    def files_if_new(section, figure_format):
        kind = frozenset(name for result in section.results.values() for name in result)
        is_new = kind not in drawn
        drawn.add(kind)
        return files(section, figure_format) if is_new else []

    monkeypatch.setattr(Section, "files", files_if_new)


@pytest.mark.slow
@pytest.mark.usefixtures("each_figure_once")
def test_the_whole_paper_runs_and_one_step_confirms_nothing(cli, root, monkeypatch):
    for name, value in {
        "experiments.normalisation.STEPS": 10,
        "experiments.classifier.DRAWS": 20,
        "experiments.gratings.UNITS": 4,
        "api.launch.PATCH_OPTIONS": {"quick": {"size": 6, "patch_count": 1000}},
    }.items():
        monkeypatch.setattr(f"pyro_eavae.{name}", value)
    output = cli("reproduce", "--data-root", root, "--steps", 1, "--jobs", 1, "--out", "out")
    results = json.loads(Path("out/results.json").read_text())
    assert "vanhateren stands in for the paper's patches" in output
    assert {row["experiment"] for row in results["claims"]} == set(range(1, 13))
    verdicts = {row["verdict"] for row in results["claims"]}
    assert {"not tested", "does not hold"} <= verdicts <= {"not tested", "does not hold", "cannot tell"}
    assert all(row["control"] == row["ours"] for row in results["claims"] if row["verdict"] == "not tested")
    assert all(row["ours"] for row in results["extras"] if row["study"] != "chestmnist-64")
    assert all(row["conditional_encoder"] for row in results["claims"] if row["study"] == "patches")
    assert ea.load("out/runs/quick/patches/gamma-laplace-seed0").vae.architecture.encoder == "mean-field"
    assert len(list(Path("out/runs/quick").glob("*/*-seed0"))) == 20


@pytest.mark.usefixtures("no_figures")
def test_runs_are_reused_and_missing_data_is_not_run(cli, root):
    shutil.copytree(root / "MNIST", "root/MNIST")
    Path("mnist").mkdir()  # a folder of a study's name is not its data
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
        "--jobs",
        1,
    ]
    cli(*arguments)
    weights = {path: path.stat().st_mtime_ns for path in Path("runs").rglob("weights.safetensors")}
    assert sorted(path.parent.name for path in weights) == ["lognormal-normal-seed3", "vae-normal-seed3"]
    assert "Zenodo" in cli(*arguments)
    assert {path: path.stat().st_mtime_ns for path in weights} == weights
    assert "--overwrite" in cli(*arguments, "--only", 5, status=2)
    claims = json.loads(Path("runs/reproduction/results.json").read_text())["claims"]
    assert {(row["experiment"], row["study"]) for row in claims if row["verdict"] != "not run"} == {(4, "mnist")}
