"""Saving and loading: damage, other writers, full disks and kills."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import REPOSITORY, same_weights

import pyro_eavae as ea

FILES = [
    "run.json",
    "weights.safetensors",
    "preparation.safetensors",
    "detector.safetensors",
    "metrics.csv",
    "splits.safetensors",
]


def train(data, steps=4, **options):
    usual = {"check_every": 2, "device": "cpu", "warm_start": False, "detector": False}
    return ea.fit(ea.build("gamma-laplace", data, latents=6), data, steps=steps, **usual | options)


def interrupt(metrics):
    if metrics["step"] == 4:
        raise KeyboardInterrupt


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    return train(tiny, out=tmp_path_factory.mktemp("saved") / "run")


def test_a_run_loads_elsewhere_as_it_was(trained):
    run = ea.load(shutil.copytree(trained.path, "moved"))
    x = run.load_data().test[:64]
    assert x.equal(trained.load_data().test[:64])
    assert run.vae.posterior(x, refine=False).z_mean.equal(trained.vae.posterior(x, refine=False).z_mean)
    assert run.metrics.values == pytest.approx(trained.metrics.values)
    assert sorted(path.name for path in Path("moved").glob("[!.]*")) == sorted(FILES)
    assert run.settings.versions["torch"] in torch.__version__


def test_a_moved_folder_is_found_under_the_data_root(folder):
    data = ea.load_data(shutil.copytree(folder / "class 0", "old/scans"), size=8)
    train(data, out="run")
    Path("old").rename("new")
    with pytest.raises(ea.EavaeError, match="--data-root"):
        ea.load("run").load_data()
    assert ea.load("run").load_data("new").test.equal(data.test)


@pytest.mark.parametrize("kept", [0, 0.5, 0.99, None])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_named(saved, name, kept):
    path = shutil.copytree(saved.path, Path("run")) / name
    if kept is None:
        path.unlink()
    else:
        os.truncate(path, int(kept * path.stat().st_size))
    with pytest.raises(ea.EavaeError, match=name):
        ea.load("run")


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith("safetensors")])
def test_a_file_of_the_right_length_whose_tail_is_wrong_is_refused(trained, name):
    path = shutil.copytree(trained.path, Path("run")) / name
    path.write_bytes(path.read_bytes()[:-8] + b"\x01" * 8)
    with pytest.raises(ea.EavaeError, match=f"{name} is damaged"):
        ea.load("run")


def test_another_runs_weights_or_checkpoint_are_refused(saved, tiny):
    train(tiny, out="run", seed=1)
    shutil.copy(saved.path / "weights.safetensors", "run")
    with pytest.raises(ea.EavaeError, match="weights.safetensors.*another run's"):
        ea.load("run")
    for seed in (0, 1):
        with pytest.raises(KeyboardInterrupt):
            train(tiny, 6, out=f"stopped{seed}", seed=seed, callback=interrupt)
    checkpoint = Path("stopped0/checkpoint.safetensors")
    for content in (checkpoint.read_bytes()[:-64] + bytes(64), Path("stopped1/checkpoint.safetensors").read_bytes()):
        checkpoint.write_bytes(content)
        with pytest.raises(ea.EavaeError, match="checkpoint.safetensors.*checksum"):
            train(tiny, 6, out="stopped0", resume=True)


def test_a_cut_checkpoint_is_named_and_left_alone(cli):
    path = shutil.copytree(REPOSITORY / "tests/released/v1-unfinished", Path("run")) / "checkpoint.safetensors"
    os.truncate(path, 5000)
    assert "checkpoint.safetensors is damaged" in cli("svi", "--resume", "--out", "run", status=1)
    assert path.stat().st_size == 5000


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda content: content.update(format_version=99, novelty=1), "format version 99.*Upgrade"),
        (lambda content: content["architecture"].update(latents=7), "weights do not fit"),
        (lambda content: content["architecture"]["scale_prior"].update(name="torch"), "has no 'torch'"),
        (lambda content: content.pop("plan"), "run.json is damaged"),
    ],
)
def test_an_altered_manifest_is_explained(saved, change, words):
    path = shutil.copytree(saved.path, Path("run")) / "run.json"
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
    with pytest.raises(ea.EavaeError, match=words):
        ea.load("run")


def test_a_run_is_never_overwritten_unasked(saved, tiny):
    shutil.copytree(saved.path, "run")
    Path("run/notes.txt").write_text("mine")
    before = contents("run")
    with pytest.raises(ea.EavaeError, match="already holds a run"):
        train(tiny, out="run")
    with pytest.raises(ea.EavaeError, match="steps is 4, not 3"):
        train(tiny, 3, out="run", resume=True)
    with pytest.raises(ea.EavaeError, match="not an empty folder"):
        train(tiny, out=".")
    assert same_weights(train(tiny, out="run", resume=True).vae, saved.vae)
    assert contents("run") == before
    train(tiny, 3, out="run", overwrite=True)
    assert ea.load("run").settings.plan.steps == 3
    assert Path("run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["metrics.csv", "data.safetensors"])
def test_a_users_file_in_a_run_folder_is_not_replaced(saved, tiny, name):
    (shutil.copytree(saved.path, Path("run")) / name).write_text("mine")
    with pytest.raises(ea.EavaeError, match="no run wrote it"):
        train(tiny, out="run", overwrite=True)
    assert Path("run", name).read_text() == "mine"


def test_the_old_run_stays_until_the_new_one_is_finished(saved, tiny, monkeypatch):
    before = contents(shutil.copytree(saved.path, "run"))
    with monkeypatch.context() as patch, pytest.raises(ea.EavaeError, match="finite"):
        patch.setattr("pyro_eavae.training.plan.Plan.rate", lambda *_: float("inf"))
        train(tiny, out="run", overwrite=True)
    assert contents("run") == before
    with pytest.raises(KeyboardInterrupt):
        train(tiny, 6, out="run", overwrite=True, callback=interrupt)
    assert before.items() <= contents("run").items()
    train(tiny, 6, out="run", resume=True)
    assert same_weights(ea.load("run").vae, train(tiny, 6).vae)
    assert not [path for path in Path("run").iterdir() if path.is_dir()]


def test_a_run_whose_settings_are_damaged_can_be_replaced(saved, tiny):
    os.truncate(shutil.copytree(saved.path, Path("run")) / "run.json", 300)
    train(tiny, out="run", overwrite=True)
    assert same_weights(ea.load("run").vae, saved.vae)


def test_a_stopped_run_is_not_started_over_unasked_even_without_its_metrics(tiny):
    with pytest.raises(KeyboardInterrupt):
        train(tiny, 6, out="run", callback=interrupt)
    Path("run/metrics.csv").unlink()
    with pytest.raises(ea.EavaeError, match="already holds a run"):
        train(tiny, 6, out="run")


def test_two_runs_cannot_share_a_folder(tiny):
    Path("run").mkdir()
    with FileLock("run/.lock"), pytest.raises(ea.EavaeError, match="Another process"):
        train(tiny, out="run")


@pytest.mark.parametrize("failing_write", range(12))
def test_a_full_disk_at_any_write_loses_nothing(saved, tiny, monkeypatch, failing_write):
    write, writes = Path.write_bytes, iter(range(100))

    def filling(path, content):
        if next(writes) == failing_write:
            write(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", filling)
    with pytest.raises(ea.EavaeError, match="No space left on device"):
        train(tiny, out="run")
    assert not list(Path("run").glob(".*partial"))
    train(tiny, out="run", resume=True)
    assert same_weights(ea.load("run").vae, saved.vae)


@pytest.mark.parametrize("overwrite", [False, True])
def test_training_finishes_while_a_spreadsheet_holds_the_metrics(saved, tiny, monkeypatch, overwrite):
    replace = Path.replace

    def as_on_windows(path, target):
        if target == Path("run/metrics.csv") and target.exists():
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(path, target)

    if overwrite:
        shutil.copytree(saved.path, "run")
    with monkeypatch.context() as patch, pytest.warns(ea.EavaeWarning, match="open in another program"):
        patch.setattr(Path, "replace", as_on_windows)
        train(tiny, 6, out="run", overwrite=overwrite)
    assert ea.load("run").metrics["step"].tolist() == [2, 4, 6]
    train(tiny, 2, out="run", overwrite=True)
    assert ea.load("run").metrics["step"].tolist() == [2]


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="other systems refuse such a name")
def test_a_folder_whose_name_is_not_unicode_resumes(tiny):
    out = os.fsdecode(b"caf\xe9")
    with pytest.raises(KeyboardInterrupt):
        train(tiny, 6, out=out, callback=interrupt)
    assert len(train(tiny, 6, out=out, resume=True).metrics) == 3


def test_data_without_its_groups_or_changed_in_place_is_not_the_runs():
    splits = dict(zip(("train", "val", "test"), torch.randn(120, 8).split(40)))
    groups = {split: 10 * number + torch.arange(40) // 4 for number, split in enumerate(splits)}
    run = train(ea.Data(**splits, groups=groups), out="run")
    ea.load("run", data=ea.Data(**splits, groups=groups))
    with pytest.raises(ea.EavaeError, match="other groups"):
        ea.load("run", data=ea.Data(**splits))
    run.save("kept", keep_data=True)
    splits["test"] *= 2
    with pytest.raises(ea.EavaeError, match="other observations"):
        run.save("changed", keep_data=True)
