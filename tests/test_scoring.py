import csv
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skimage.data
import torch
import xarray as xr
from PIL import Image

import pyro_eavae as ea
from pyro_eavae.data.corruptions import add_noise, blur, shuffle_pixels

TO_THE_LAST_BIT = torch.__version__ >= "2.13"  # older kernels round by a row's place in its batch


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_strange_images_score_higher(own_run):
    x = own_run.load_data().test
    usual = ea.score(own_run, x)
    assert usual["flagged"].sum() == 8  # these are the 180 calibration images, each tied with itself
    for strange in (blur(x, 4), add_noise(x, 0.2), shuffle_pixels(x), 1 - x):
        assert ea.outlier_metrics(usual["outlier_score"], ea.score(own_run, strange)["outlier_score"])["auroc"] > 0.95


def test_p_values_are_uniform_for_fresh_in_domain_images():
    x = torch.rand(6000, 1, 8, 8)
    data = ea.Data(x[:1000], x[1000:1500], x[1500:3500])
    table = ea.score(ea.fit(ea.build("lognormal-normal", data, hidden=(4,)), data, steps=20), x[3500:], 0.1)
    assert table["flagged"].mean() == pytest.approx(0.1, abs=0.025)
    assert table["p_value"].quantile([0.25, 0.5, 0.75]).tolist() == pytest.approx([0.25, 0.5, 0.75], abs=0.04)


@pytest.mark.parametrize("name", ["own_run", "trained", "twin"])
def test_a_score_depends_on_neither_batch_nor_chance(name, request):
    run = request.getfixturevalue(name)
    x = run.load_data().test[:150]
    together = ea.score(run, x).drop(columns="path")
    assert together["error"].eq("").all()
    for rows in ([77], [149, 3, 64]):
        apart = ea.score(ea.load(run.path), x[rows]).drop(columns="path")
        pd.testing.assert_frame_equal(apart, together.iloc[rows].reset_index(drop=True), check_exact=TO_THE_LAST_BIT)


def test_files_arrays_and_lossless_forms_agree(own_run, folder):
    file = next(folder.rglob("*.png"))
    pixels = np.asarray(Image.open(file))
    Image.fromarray(pixels.astype("u2") * 257).save("deep.tif")
    Image.fromarray(pixels).convert("RGBA").save("colour.png")
    scores = [
        ea.score(own_run, source)["outlier_score"].item()
        for source in (file, "deep.tif", ["colour.png"], pixels, [pixels])
    ]
    assert len(set(scores)) == 1


def test_the_command_keeps_going_and_names_stay_text(cli, own_run, folder):
    names = ["=SUM(1).png", "<b>.png", 'a, "b"\n.png', "-1 é.png", "@x.png"]
    for name, source in zip(names, folder.rglob("*.png")):
        shutil.copy(source, name)
    Path("broken.png").write_text("?")
    output = cli("score", own_run.path, "--out", "s.csv", "--page", "p.html", "--", *names, "broken.png")
    assert "Scored 5 images" in output
    assert "1 could not be read" in output
    *good, bad = rows_of("s.csv")
    assert [Path(row["path"]).name for row in good] == names
    assert not any(row["path"][0] in "=+-@" for row in good)
    assert all(row["flagged"] in ("True", "False") and float(row["width"]) > 0 and not row["error"] for row in good)
    assert (bad["outlier_score"], bad["flagged"]) == ("", "")
    assert "cannot be read" in bad["error"]
    page = Path("p.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;.png" in page
    assert "<b>" not in page


def test_known_outliers_are_measured(cli, own_run, folder):
    np.save("noise.npy", np.random.default_rng(0).random((20, 40, 50)))
    assert "AUROC 1.0000" in cli(
        "score", own_run.path, folder / "class 0", ".", "--outliers", "noise.npy", "--out", "s.csv"
    )
    assert [row["known_outlier"] for row in rows_of("s.csv")] == ["False"] * 178 + ["True"] * 20


def test_the_metrics_on_a_case_worked_by_hand():
    metrics = ea.outlier_metrics([0, 1, 2, 4, np.nan], [3, 5])
    assert metrics == pytest.approx({"auroc": 7 / 8, "aupr": (1 + 2 / 3) / 2, "fpr_at_95_recall": 1 / 4})


def test_mistakes_are_explained(cli, own_run, folder):
    Path("empty").mkdir()
    file = shutil.copy(next(folder.rglob("*.png")), "a.png")
    assert "no image files" in cli("score", own_run.path, "empty", "--out", "s.csv", status=1)
    assert "does not exist" in cli("score", own_run.path, "absent", "--out", "s.csv", status=2)
    assert "180 held-out" in cli("score", own_run.path, file, "--out", "s.csv", "--false-alarm-rate", 0.001, status=1)
    assert "between 0 and 1" in cli("score", own_run.path, file, "--out", "s.csv", "--false-alarm-rate", 2, status=2)
    assert "one of the inputs" in cli("score", own_run.path, file, "--out", file, status=2)
    assert not Path("s.csv").exists()
    x = torch.rand(3, 1, 32, 32)
    x[1], x[2] = torch.nan, 7
    good, not_a_number, too_bright = ea.score(own_run, x)["error"]
    assert (good, "NaN" in not_a_number, "--intensity-range" in too_bright) == ("", True, True)


def test_encodings_in_each_format(cli, own_run, folder):
    files = sorted((folder / "class 2").iterdir())[:3]
    Path("broken.png").write_text("?")
    for name in ("codes.npz", "codes.csv", "codes.nc"):
        assert "Encoded 3 images; 1 could not" in cli("encode", own_run.path, *files, "broken.png", "--out", name)
    q = own_run.vae.posterior(torch.tensor(np.stack([Image.open(file) for file in files]) / 255).float()[:, None])
    archive, table = np.load("codes.npz"), pd.read_csv("codes.csv")
    assert archive["path"].tolist() == table["path"].tolist() == [*map(str, files), "broken.png"]
    for z_std in (archive["z_std"], table.filter(like="z_std").values, xr.load_dataset("codes.nc")["z_std"].values):
        assert z_std[:3] == pytest.approx(q.z_std.numpy(), rel=1e-4)
        assert np.isnan(z_std[3]).all()


def test_a_patch_run_scores_whole_pictures_without_its_training_files():
    grass = skimage.data.grass()
    np.save("crops.npy", grass[:480, :480].reshape(12, 40, 12, 40).swapaxes(1, 2).reshape(-1, 40, 40))
    data = ea.load_data("crops.npy", patches=True, size=8, patch_count=3000)
    ea.fit(ea.build("gamma-laplace", data), data, steps=100, out="run", device="cpu")
    own = ea.score(ea.load("run"), "crops.npy")
    Path("crops.npy").unlink()
    run = ea.load("run")
    assert len(own) == 144
    assert own["flagged"].mean() < 0.15
    assert ea.score(run, skimage.data.brick()[:40, :40])["flagged"].item()
    assert "smaller than the model's" in ea.score(run, grass[:6, :6])["error"].item()
    assert ea.encode(run, grass[:16, :16])["path"].size == 4


def test_a_run_calibrated_on_single_patches_says_so(trained):
    with pytest.warns(ea.EavaeWarning, match="calibrated on single patches"):
        ea.score(trained, skimage.data.grass()[:48, :48])


@pytest.mark.slow
def test_real_scans(real_data):
    with zipfile.ZipFile(real_data / "xrays" / "scans_64.zip") as archive:
        archive.extractall()
    data = ea.load_data("chest-train")
    run = ea.fit(ea.build("lognormal-normal", data), data, steps=120)
    usual = ea.score(run, "chest-test")
    assert 0.02 <= usual["flagged"].mean() <= 0.08
    for other in ("hand", "head-ct"):
        assert ea.outlier_metrics(usual["outlier_score"], ea.score(run, other)["outlier_score"])["auroc"] > 0.98


def test_bf16_moves_the_rough_elbo_a_little_and_nothing_else(own_run, monkeypatch):
    tables = []
    for has_bf16 in (False, True):
        monkeypatch.setattr("pyro_eavae.models.answers.has_bf16", lambda _, answer=has_bf16: answer)
        tables.append(ea.score(own_run, own_run.load_data().test[:8]))
    exact, rounded = tables
    assert rounded.drop(columns="elbo").equals(exact.drop(columns="elbo"))
    assert 0 < (rounded["elbo"] - exact["elbo"]).abs().max() < 0.05 * exact["elbo"].std()
