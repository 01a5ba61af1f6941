import json
import subprocess
import sys
from pathlib import Path

import click
import pytest
import torch
from helpers import REPOSITORY, TINY
from PIL import Image

import pyro_eavae as ea
from pyro_eavae.cli import main
from pyro_eavae.models.parts import LIKELIHOODS


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()


def test_help_imports_nothing_heavy():
    code = "from pyro_eavae.cli import main\nfor name in main.commands: main([name, '--help'], standalone_mode=False)"
    assert not {"torch", "numpy", "matplotlib", "arviz"} & set(modules_after(code))


@pytest.mark.slow
def test_training_imports_neither_arviz_nor_medmnist():
    code = "from pyro_eavae import *\nd = load_data(size=6, patch_count=200)\nfit(build('vae-normal', d), d, steps=1)"
    assert not {"arviz", "medmnist"} & set(modules_after(code))


@pytest.mark.parametrize(("command", "third"), [("svi", "--out"), ("sweep", "--seeds")])
def test_help_shows_the_common_options_first(cli, command, third):
    text = cli(command, "--help")
    assert [line.split()[0] for line in text.splitlines() if line.startswith("  --")][:3] == [
        "--model",
        "--data",
        third,
    ]
    assert all(name in "".join(text.split()) for name in LIKELIHOODS)


def test_svi_writes_a_run_and_its_report_under_runs(cli):
    output = cli("svi", *TINY, "--steps", 40)
    folder = Path("runs/gamma-laplace-photos")
    assert "Estimated training time" in output
    assert "of the prior's on a blank" in output
    assert output.strip().endswith(str(folder / "report.html"))
    results = json.loads((folder / "results.json").read_text())["results"]
    assert list(results) == ["first-look", "hidden", "contrast", "filters", "scale", "training"]
    assert 0 < results["contrast"]["gamma-laplace"]["top_tenth"] < results["contrast"]["gamma-laplace"]["blank"]
    assert len(list(folder.glob("figures/*.svg"))) == (folder / "report.html").read_text(encoding="utf-8").count("<img")
    assert "gamma-laplace-photos-2" in cli("svi", *TINY, "--epochs", 1)


@pytest.mark.usefixtures("no_figures")
def test_svi_sets_the_twin_beside_the_run(cli, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    arguments = ("svi", *TINY, "--steps", 100, "--twin", "--learn-prior", "s", "--latents", 33, "--out", "run")
    assert "Twin: run-twin" in cli(*arguments)
    scaled, plain = json.loads(Path("run/results.json").read_text())["results"]["first-look"].values()
    assert scaled["blank"] > 2 * plain["blank"] and scaled["blank"] > scaled["faint"] > scaled["clear"]
    assert ea.load("run-twin").vae.architecture.units == 33
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert page.count("<section") == page.count("?</strong>") and "whitened patches" in page
    cli(*arguments, "--resume")
    Path("run").rename("elsewhere")
    assert "run-twin already holds a run" in cli(*arguments, status=1)
    assert not Path("run").exists()
    assert "needs an EA-VAE" in cli("svi", "--model", "vae-normal", "--twin", status=2)


@pytest.mark.usefixtures("no_figures")
def test_analyze_says_why_it_skips(cli, trained, twin):
    output = cli("analyze", trained.path, twin.path, "--only", "1,scale", "--only", "morphing")
    assert "Experiment 3 (scale) needs a scale latent, and only one. It was skipped for vae-laplace." in output
    assert "Experiment 5 (morphing) needs whole images" in output
    results = json.loads(Path("runs/analyze-gamma-plain/results.json").read_text())["results"]
    assert list(results["contrast"]) == ["gamma-laplace", "vae-laplace"]
    assert "1 contrast, 2 filters" in cli("analyze", trained.path, "--only", "99", status=2)


def test_sample_is_seeded(cli, trained):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        cli("sample", trained.path, "--out", f"{name}.png", "--seed", seed, "--count", 4)
    a, b, c = (Image.open(f"{name}.png").tobytes() for name in "abc")
    assert a == b != c


def test_audit_of_a_convolutional_model(cli, own_run):
    assert "Verdict: unknown" in cli(
        "audit", own_run.path, "--out", "out", "--images", 5, "--draws", 8, "--nuts-images", 1
    )
    assert json.loads(Path("out/results.json").read_text())["verdict"] == "unknown"
    assert Path("out/audit.nc").is_file()


def test_wrong_calls(cli):
    assert "softlaplace-normal" in cli("svi", "--model", "gamma", status=2)
    assert "chestmnist" in cli("svi", "--model", "vae-normal", "--data", "absent", status=2)
    assert "Give --model" in cli("svi", status=2)
    assert "cannot be the twin" in cli("svi", *TINY, "--twin-of", "gamma-laplace", status=2)
    assert "needs a linear decoder" in cli("svi", *TINY, "--network", "conv", "--encoder", "conditional", status=2)
    assert "Unknown device" in cli("svi", *TINY, "--device", "tpu", status=2)
    assert "not available" in cli("svi", *TINY, "--device", f"cuda:{torch.cuda.device_count()}", status=1)
    assert "not a run folder" in cli("audit", "absent", status=1)
    assert not Path("runs").exists()


NUMERIC = [
    (name, option.opts[0])
    for name, command in main.commands.items()
    for option in command.params
    if isinstance(option.type, click.types.IntParamType | click.types.FloatParamType)
    or option.name in ("beta_z", "beta_s", "hidden", "seeds")
    if name != "sweep" or option.name in ("seeds", "jobs", "latents")  # it has the others from svi
]
ZERO_IS_FINE = {"--seed", "--weight-decay", "--nuts-images", "--fading"}


@pytest.mark.parametrize(("command", "option"), NUMERIC)
def test_zero_negative_and_absurd_values_are_refused(cli, trained, root, command, option):
    arguments = {
        "svi": TINY,
        "sweep": [*TINY, "--seeds", 1],
        "score": [trained.path, REPOSITORY / "cli.py", "--out", "s.csv"],
        "restore": [REPOSITORY / "cli.py", "--out", "out"],
        "reproduce": ["--only", "cmnist-3d", "--data-root", root],
    }.get(command, [trained.path])
    absurd = 10**40 if command == "restore" else 10**20  # a picture may be in any units
    negative = "-2" if option == "--jobs" else "-1"  # as in joblib, -1 jobs means one on each core
    for value in [negative, "nan", str(absurd), *([] if option in ZERO_IS_FINE else ["0"])]:
        output = cli(command, *arguments, option, value, status=2)
        assert option.removeprefix("--").split("-")[0] in output.split("Error:")[1], value


def test_a_diverged_run_is_explained_in_our_words_alone(cli, monkeypatch):
    monkeypatch.setattr("pyro_eavae.training.plan.Plan.rate", lambda *_: float("inf"))
    output = cli("svi", *TINY, "--steps", 5, "--no-tuned", status=1)
    assert "stopped being finite" in output
    assert "Warning" not in output
