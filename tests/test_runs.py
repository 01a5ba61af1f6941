import errno
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import COMMAND, REPOSITORY, TINY, same_weights

import pyro_eavae as ea
from pyro_eavae.runs.folder import RunFolder

RELEASED = REPOSITORY / "tests" / "released"
FILES = [
    "run.json",
    "weights.safetensors",
    "preparation.safetensors",
    "detector.safetensors",
    "metrics.csv",
    "splits.safetensors",
]


def test_a_run_loads_elsewhere_as_it_was(trained):
    run = ea.load(shutil.copytree(trained.path, "moved"))
    x = run.load_data().test[:64]
    assert x.equal(trained.load_data().test[:64])
    assert run.vae.posterior(x).z_mean.equal(trained.vae.posterior(x).z_mean)
    assert run.metrics.values == pytest.approx(trained.metrics.values)
    assert sorted(path.name for path in Path("moved").glob("[!.]*")) == sorted(FILES)
    assert run.settings.versions["torch"] in torch.__version__


@pytest.mark.filterwarnings("ignore:This run was calibrated")
@pytest.mark.parametrize("name", ["v1-patches", "v1-images", "v2-patches", "v2-images"])
def test_a_released_run_folder_opens_whole(name, monkeypatch):
    """These folders and their expected outputs never change. Only from format 2 may bf16 round the ELBO."""
    monkeypatch.setattr("pyro_eavae.models.answers.has_bf16", lambda _: name.startswith("v1"))
    run, expected = ea.load(RELEASED / name), safetensors.torch.load_file(RELEASED / f"{name}-expected.safetensors")
    q, table = run.vae.posterior(expected["x"]), ea.score(run, expected["pictures"].numpy())
    found = {**vars(q), "decoded": run.vae.decode(q.z_mean, q.s_mean)}
    found |= {column: torch.tensor(table[column].to_numpy()).float() for column in ("outlier_score", "elbo", "width")}
    for key, values in found.items():
        torch.testing.assert_close(values, expected[key], rtol=2e-3, atol=2e-3)
    assert len(run.metrics) == run.settings.checks
    if name.endswith("patches"):
        torch.testing.assert_close(run.load_data().test[:4], expected["x"], rtol=1e-3, atol=1e-3)


@pytest.mark.usefixtures("no_figures")
def test_a_moved_folder_is_found_under_the_data_root(cli, folder):
    shutil.copytree(folder / "class 0", "old/scans")
    cli("svi", "--model", "vae-normal", "--data", "old/scans", "--steps", 2, "--hidden", 4, "--out", "run")
    Path("old").rename("new")
    assert "--data-root" in cli("analyze", "run", status=1)
    assert len(ea.load("run").load_data("new").test) == 36
    cli("svi", "--resume", "--out", "run", "--data", "new/scans")


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("name", ["v1-unfinished", "v2-unfinished"])
def test_a_released_checkpoint_resumes(cli, name):
    shutil.copytree(RELEASED / name, "run")
    cli("svi", "--resume", "--out", "run")
    assert ea.load("run").metrics["step"].tolist() == [20, 40]


@pytest.mark.filterwarnings("ignore::pyro_eavae.EavaeWarning")
def test_a_released_run_of_restore_opens_whole():
    run = ea.load(RELEASED / "v2-restore")
    expected = safetensors.torch.load_file(RELEASED / "v2-restore-expected.safetensors")
    (result,) = ea.restore([expected["noisy"].numpy()], run=run, sigma=20)
    for name in ("mean", "std"):  # in grey levels: rounding may change which patches are alike
        assert (expected[name] - torch.tensor(getattr(result, name))).abs().mean() < 0.05
    assert run.load_data().shape == (1, 10, 10)


@pytest.mark.parametrize("kept", [0, 0.5, 0.99, None])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_named(trained, cli, name, kept):
    path = shutil.copytree(trained.path, Path("run")) / name
    if kept is None:
        path.unlink()
    else:
        os.truncate(path, int(kept * path.stat().st_size))
    assert name in cli("sample", "run", status=1)


def test_a_cut_checkpoint_is_named_and_left_alone(cli):
    path = shutil.copytree(RELEASED / "v1-unfinished", Path("run")) / "checkpoint.safetensors"
    os.truncate(path, 5000)
    assert "checkpoint.safetensors is damaged" in cli("svi", "--resume", "--out", "run", status=1)
    assert path.stat().st_size == 5000


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda content: content.update(format_version=3, novelty=1), "format version 3.*Upgrade"),
        (lambda content: content["architecture"].update(latents=7), "weights do not fit"),
        (lambda content: content["architecture"]["scale_prior"].update(name="torch"), "has no 'torch'"),
        (lambda content: content.pop("plan"), "run.json is damaged"),
    ],
)
def test_an_altered_manifest_is_explained(trained, change, words):
    path = shutil.copytree(trained.path, Path("run")) / "run.json"
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
    with pytest.raises(ea.EavaeError, match=words):
        ea.load("run")


@pytest.mark.usefixtures("no_figures")
def test_a_run_is_never_overwritten_unasked(cli, tiny):
    ea.fit(ea.build("gamma-laplace", tiny), tiny, steps=2, batch_size=32, out="run")
    Path("run/notes.txt").write_text("mine")
    weights = Path("run/weights.safetensors").read_bytes()
    assert "already holds a run" in cli("svi", *TINY, "--out", "run", status=1)
    assert "steps is 2, not 3" in cli("svi", *TINY, "--steps", 3, "--out", "run", "--resume", status=2)
    assert "model is gamma-laplace" in cli("svi", "--model", "lognormal-laplace", "--out", "run", "--resume", status=2)
    cli("svi", *TINY, "--out", "run", "--resume")
    assert Path("run/weights.safetensors").read_bytes() == weights
    cli("svi", *TINY, "--steps", 3, "--out", "run", "--overwrite")
    assert Path("run/weights.safetensors").read_bytes() != weights
    assert Path("run/notes.txt").read_text() == "mine"
    assert "not an empty folder" in cli("svi", *TINY, "--out", ".", status=1)


def test_two_runs_cannot_share_a_folder(tiny):
    with RunFolder("run").locked(), pytest.raises(ea.EavaeError, match="Another process is training"):
        ea.fit(ea.build("gamma-laplace", tiny), tiny, steps=2, out="run", overwrite=True)


@pytest.mark.parametrize("failing_write", range(11))
def test_a_full_disk_at_any_write_loses_nothing(tiny, monkeypatch, failing_write):
    def train(**options):
        return ea.fit(
            ea.build("gamma-laplace", tiny), tiny, steps=4, check_every=2, device="cpu", tuned=False, **options
        )

    write, writes = Path.write_bytes, iter(range(100))

    def filling(path, content):
        if next(writes) == failing_write:
            write(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", filling)
    with pytest.raises(ea.EavaeError, match="No space left on device"):
        train(out="run")
    assert not list(Path("run").glob(".*partial"))
    train(out="run", resume=True)
    assert same_weights(ea.load("run").vae, train().vae)


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_training_survives_kills_and_ctrl_c(cli):
    arguments = ["svi", *TINY, "--steps", "300", "--check-every", "25"]
    cli(*arguments, "--out", "unbroken")
    moments, checkpoint = random.Random(0), Path("broken/checkpoint.safetensors")
    for stop in (signal.SIGKILL, signal.SIGINT):
        last = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        process = subprocess.Popen(
            [*COMMAND, *arguments, "--out", "broken", "--resume"],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
        while process.poll() is None and (checkpoint.exists() and checkpoint.stat().st_mtime_ns) == last:
            time.sleep(0.01)
        time.sleep(moments.uniform(0, 0.2))
        process.send_signal(stop)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert "--resume" in errors
    cli("svi", "--resume", "--out", "broken", "--device", "cpu")
    assert same_weights(ea.load("broken").vae, ea.load("unbroken").vae)
