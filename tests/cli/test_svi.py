"""`svi` and `sweep`: twins, kills, and going on from a run."""

import json
import shutil
import signal
import subprocess
import time
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import COMMAND, TINY, same_weights

import pyro_eavae as ea

SHORT = ["--latents", 4, "--steps", 4, "--check-every", 2, "--no-warm-start", "--no-detector", "--device", "cpu"]


@pytest.fixture
def one_core(monkeypatch):
    """The twin then trains after the model, which spares the start of a worker."""
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)


@pytest.fixture
def reported(monkeypatch, one_core):
    """The runs of the last report, in place of the report."""
    runs = []
    monkeypatch.setattr("pyro_eavae.cli.svi._report_on", lambda its, *_: runs.__setitem__(slice(None), its))
    return runs


@pytest.fixture
def command():
    np.save("x.npy", np.random.default_rng(0).integers(0, 256, (100, 6, 6), "u1"))
    return ["svi", "--model", "gamma-laplace", "--data", "x.npy", "--size", 6, "--network", "dense", *SHORT]


def pair(out):
    return [ea.load(out), ea.load(f"{out}-twin")]


def assert_same(first, second):
    assert all(same_weights(a.vae, b.vae) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("overwrite", [False, True])
def test_after_a_kill_at_any_moment_resume_alone_finishes_the_model_and_its_twin(
    cli, command, reported, monkeypatch, overwrite
):
    """A copy of the folders before each change to them is what a kill at that moment would leave."""
    numbers = count()

    def copying_first(change):
        def changed(path, *arguments, **options):
            if path.exists():
                shutil.copytree("live", f"killed/{next(numbers)}")
            return change(path, *arguments, **options)

        return changed

    if overwrite:
        cli(*command, "--twin", "--seed", 1, "--out", "live/run")
    again = [*command, "--twin", *["--overwrite"] * overwrite]
    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        cli(*again, "--out", "live/run")
    unbroken, moments = pair("live/run"), next(numbers)
    assert moments > 20

    has_begun = False
    for moment in range(moments):
        out = f"killed/{moment}/run"
        if overwrite:
            assert [run.settings.plan.seed for run in pair(out)] != [0, 1], "the old twin lies beside the new model"
        has_begun |= any(Path(out).rglob("checkpoint.safetensors"))
        if moment % 4 == 0 or moment == moments - 1:
            cli(*(["svi", "--resume"] if has_begun else again), "--out", out)  # before that, nothing can be lost
            assert_same(pair(out), unbroken)
            assert_same(reported, unbroken)


@pytest.mark.parametrize(
    "more", [[], ["--likelihood", "poisson"], ["--preset", "paper", "--hidden", 4, "--learning-rate", 0.002]]
)
def test_a_twin_that_is_added_later_is_the_one_that_the_command_would_have_made(cli, command, reported, more):
    cli(*command, *more, "--twin", "--out", "both")
    cli(*command, *more, "--out", "later")
    cli("svi", "--resume", "--twin", "--out", "later")
    cli(*command, *more, "--model", "vae-laplace", "--twin-of", "gamma-laplace", "--out", "alone")
    assert_same(pair("later"), pair("both"))
    assert_same([ea.load("later-twin")], [ea.load("alone")])
    assert ea.load("later-twin").settings.plan == ea.load("alone").settings.plan


def test_the_twin_of_a_run_that_is_replaced_is_kept_and_does_not_pass_for_the_new_ones(cli, command, reported):
    cli(*command, "--twin", "--out", "run")
    old_twin = ea.load("run-twin")
    cli(*command, "--seed", 1, "--out", "run", "--overwrite")
    (aside,) = Path().glob("run-twin*")
    assert aside.name != "run-twin" and same_weights(ea.load(aside).vae, old_twin.vae)
    aside.rename("run-twin")
    cli("svi", "--resume", "--out", "run")
    assert len(reported) == 1
    assert "run-twin holds another run" in cli("svi", "--resume", "--twin", "--out", "run", status=1)


@pytest.mark.usefixtures("no_figures", "one_core")
def test_only_run_json_has_an_absolute_path(cli, command, tmp_path):
    cli(*command, "--data", tmp_path / "x.npy", "--twin", "--out", tmp_path / "run")
    written = [path for path in Path().glob("run*/**/*") if path.is_file()]
    assert {path.name for path in written if str(tmp_path).encode() in path.read_bytes()} == {"run.json"}


def test_options_that_are_given_again_must_agree(cli, command, reported):
    cli(*command, "--out", "run")
    assert "steps is 4, not 3" in cli("svi", "--steps", 3, "--out", "run", "--resume", status=2)
    assert "model is gamma-laplace" in cli("svi", "--model", "lognormal-laplace", "--out", "run", "--resume", status=2)
    assert "size is 6, not 8" in cli("svi", "--size", 8, "--out", "run", "--resume", status=2)
    cli(*command, "--out", "run", "--resume")
    Path("x.npy").rename("moved.npy")
    cli("svi", "--data", "moved.npy", "--out", "run", "--resume")


def test_init_inherits_the_settings_and_the_grouping(cli, folder, reported):
    own = ["--batch-size", 17, "--learning-rate", 0.004, "--fading", 0.3, "--group-by", r"patient\d+", "--size", 8]
    cli("svi", "--model", "gamma-laplace", "--data", folder / "class 0", *SHORT, *own, "--out", "first")
    cli("svi", "--init", "first", "--data", folder / "class 1", "--no-detector", "--out", "second")
    first, second = (ea.load(name).settings for name in ("first", "second"))
    assert second.plan.model_dump(exclude={"beta_z", "beta_s"}) == first.plan.model_dump(exclude={"beta_z", "beta_s"})
    assert (second.data.source.group_by, second.parent.path) == (r"patient\d+", str(Path("first").resolve()))


@pytest.mark.usefixtures("no_figures")
def test_vectors_train_from_a_file(cli):
    np.savez("x.npz", x=np.random.default_rng(0).normal(size=(200, 5)))
    cli("svi", "--model", "gamma-laplace", "--data", "x.npz", *SHORT, "--out", "run")
    cli("svi", "--init", "run", "--data", "x.npz", "--out", "more")
    assert ea.load("more").load_data().shape == (5,) and Path("more/report.html").exists()


@pytest.mark.usefixtures("one_core")
def test_a_table_goes_from_its_file_to_a_report_by_the_names_of_its_columns(cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.poisson(30, (200, 5)), columns=list("abcde"))
    others = {
        "batch": rng.choice(["x", "y"], 200),
        "age": rng.uniform(20, 80, 200),
        "kind": rng.choice(["B", "T"], 200),
    }
    table.assign(**others, patient=np.arange(200) % 25, ward=np.arange(200) % 3).to_csv("cells.csv", index=False)
    named = ["--covariate", "batch", "--covariate", "age", "--labels", "kind", "--group-by", "patient", "--ignore", "e"]
    model = ["--model", "lognormal-normal", "--likelihood", "negative-binomial", *SHORT]
    cli("svi", *model, "--data", "cells.csv", *named, "--ignore", "ward", "--figure-format", "pdf", "--out", "run")
    data = ea.load("run").load_data()
    assert (data.columns, data.class_names, data.covariates["test"].shape[1]) == (list("abcd"), ("B", "T"), 3)
    assert not set(data.index["test"] % 25) & set(data.index["train"] % 25)
    assert {path.suffix for path in Path("run/figures").glob("[!.]*")} == {".pdf"}
    cli("svi", "--init", "run", "--data", "cells.csv", "--out", "more")
    assert ea.load("more").load_data().columns == list("abcd")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")
@pytest.mark.usefixtures("no_figures", "one_core")
def test_a_model_and_its_twin_survive_real_kills_and_ctrl_c(cli):
    arguments = ["svi", *TINY, *map(str, SHORT), "--steps", "100", "--check-every", "5", "--twin"]
    cli(*arguments, "--out", "unbroken")
    for stop, sign in ((signal.SIGKILL, "broken/checkpoint.safetensors"), (signal.SIGINT, "broken-twin/metrics.csv")):
        process = subprocess.Popen(
            [*COMMAND, *arguments, "--out", "broken"],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
        while process.poll() is None and not Path(sign).exists():
            time.sleep(0.01)
        process.send_signal(stop)
        errors, arguments = process.communicate(timeout=60)[1], ["svi", "--resume", "--device", "cpu"]
    assert process.returncode == 1 and "--resume" in errors and "Traceback" not in errors
    cli(*arguments, "--out", "broken")
    assert_same(pair("broken"), pair("unbroken"))
    assert len(json.loads(Path("broken/results.json").read_text())["results"]["first-look"]) == 2


@pytest.mark.usefixtures("no_figures")
def test_sweep_trains_each_combination_and_compares_them(cli):
    swept = ["--model", "vae-laplace", "--scale-prior", "Gamma(3, 2)", "--scale-prior", "Weibull(1, 1.5)"]
    output = cli("sweep", *TINY, *SHORT[:-2], *swept, "--seeds", 1, "--out", "priors")
    assert output.strip().endswith(str(Path("priors/report.html")))
    priors = [str(ea.load(path.parent).settings.architecture.scale_prior) for path in Path("priors").glob("*/run.json")]
    assert sorted(priors) == ["Gamma(3, 2)", "None", "Weibull(1, 1.5)"]
    assert "only once" in cli("sweep", *TINY, "--size", 8, status=2)


@pytest.mark.usefixtures("no_figures")
def test_a_second_value_for_an_option_trains_only_the_new_variant(cli, command):
    sweep = ["sweep", *command[1:], "--seeds", 1, "--learning-rate", 0.001, "--out", "out"]
    cli(*sweep)
    first = Path("out/gamma-laplace-seed0/weights.safetensors")
    written = first.stat().st_mtime_ns
    cli(*sweep, "--learning-rate", 0.002)
    rates = [ea.load(path.parent).settings.plan.learning_rate for path in Path("out").glob("*/run.json")]
    assert sorted(rates) == [0.001, 0.002] and first.stat().st_mtime_ns == written
    assert "learning_rate=0.001" in Path("out/report.html").read_text(encoding="utf-8")
