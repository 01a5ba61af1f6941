"""Faults that a few latents cannot see, the maps that show them, and the calibration of patch models."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import torch
import xarray as xr
from PIL import Image

import pyro_eavae as ea
from pyro_eavae.data.corruptions import blur
from pyro_eavae.scoring.detector import Detector, fit_detector
from pyro_eavae.scoring.mixture import Mixture
from pyro_eavae.scoring.rarity import fit_rarity, rarity
from pyro_eavae.scoring.statistics import measure


def textures(count, side, seed):
    """Broad shapes of any contrast, under a grain that is always the same."""
    rng = np.random.default_rng(seed)
    shapes = scipy.ndimage.gaussian_filter(rng.normal(size=(count, side, side)), 2, axes=(1, 2), mode="wrap")
    pixels = 128 + rng.uniform(80, 240, (count, 1, 1)) * shapes + rng.normal(0, 2, shapes.shape)
    return pixels.clip(0, 255).round().astype("u1")


def as_tensor(pixels):
    return torch.tensor(pixels / 255, dtype=torch.float32)[:, None]


def through_jpeg(x):
    files = [io.BytesIO() for _ in x]
    for image, file in zip(x, files):
        Image.fromarray((255 * image[0]).round().byte().numpy()).save(file, "JPEG", quality=50)
    return as_tensor(np.stack([Image.open(file) for file in files]))


def auroc(usual, strange):
    return ea.outlier_metrics(usual, strange)["auroc"]


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    x = as_tensor(textures(900, 32, seed=0))
    data = ea.Data(x[:500], x[500:600], x[600:])
    vae = ea.build("lognormal-normal", data, hidden=(4, 4, 4), latents=4)
    return ea.fit(vae, data, steps=20, out=tmp_path_factory.mktemp("runs") / "whole", device="cpu")


@pytest.fixture(scope="module")
def patch_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    np.save(folder / "textures.npy", textures(1000, 32, seed=0))
    data = ea.load_data(folder / "textures.npy", patches=True, size=5, patch_count=2000)
    return ea.fit(ea.build("gamma-laplace", data), data, steps=30, out=folder / "patches", device="cpu")


FAULTS = {
    "blocks": through_jpeg,
    "too smooth": lambda x: blur(x, 0.5),
    "too rough": lambda x: x + 0.01 * torch.randn_like(x),
    "stripes": lambda x: x + 0.008 * torch.randn_like(x[..., :1]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faint_faults_are_found_that_the_whole_image_hides(whole_run, fault):
    x = as_tensor(textures(64, 32, seed=1))
    sets = (x, FAULTS[fault](x).clamp(0, 1))
    assert auroc(*(ea.score(whole_run, each)["outlier_score"] for each in sets)) > 0.95
    detector = Detector(**whole_run._detector)
    assert auroc(*(detector.surprise(measure(whole_run.vae, [each])) for each in sets)) < 0.9


@pytest.mark.parametrize("name", ["whole_run", "patch_run"])
def test_a_map_is_bright_where_the_fault_is(cli, name, request):
    clean = textures(1, 32, seed=2)[0]
    spoiled = clean.astype(float)
    spoiled[4:12, 20:28] += np.random.default_rng(0).normal(0, 25, (8, 8))
    Path("in/deep").mkdir(parents=True)
    Image.fromarray(clean).save("in/clean.bmp")
    Image.fromarray(spoiled.clip(0, 255).astype("u1")).save("in/deep/spoiled.png")
    np.save("in/stack.npy", textures(2, 48, seed=3)[:, :41])
    Path("in/broken.png").write_text("?")
    arguments = (
        "score",
        request.getfixturevalue(name).path,
        "in",
        "--out",
        "s.csv",
        "--maps",
        "maps",
        "--page",
        "p.html",
    )
    cli(*arguments)
    cli(*arguments)  # its own outputs may be replaced
    maps = {file.relative_to("maps").as_posix(): np.array(Image.open(file)) for file in Path("maps").rglob("*.png")}
    sizes = {"clean.png": (32, 32), "deep/spoiled.png": (32, 32), "stack[0].png": (41, 48), "stack[1].png": (41, 48)}
    assert {file: values.shape for file, values in maps.items()} == sizes
    found = maps["deep/spoiled.png"]
    row, column = np.unravel_index(found.argmax(), found.shape)
    assert 2 <= row < 14
    assert 18 <= column < 30
    assert found[4:12, 20:28].mean() > found[20:, :12].mean() + 50
    assert maps["clean.png"].mean() < 64
    assert Path("p.html").read_text(encoding="utf-8").count('alt="surprise"') == 4


def test_maps_of_namesakes_stay_apart_and_replace_nothing(cli, whole_run):
    Path("in").mkdir()
    for suffix, pixels in zip(("png", "bmp"), textures(2, 32, seed=2)):
        Image.fromarray(pixels).save(f"in/a.{suffix}")
    cli("score", whole_run.path, "in", "--out", "s.csv", "--maps", "maps")
    assert sorted(file.name for file in Path("maps").glob("*.png")) == ["a.bmp.png", "a.png.png"]
    before = Path(shutil.copy("in/a.png", "maps/a.png")).read_bytes()
    for folder, words in (("in", "one of the inputs"), ("maps", "left as it is")):
        assert words in cli("score", whole_run.path, "in/a.png", "--out", "s.csv", "--maps", folder, status=2)
        assert Path(folder, "a.png").read_bytes() == before


@pytest.mark.parametrize("size", [(5, 5), (10, 10), (15, 20), (32, 32)], ids=str)
def test_the_false_alarm_rate_holds_at_every_crop_size(patch_run, size):
    crops = textures(600, 32, seed=4)[:, : size[0], : size[1]]
    assert 0.04 < ea.score(patch_run, list(crops), 0.1)["flagged"].mean() < 0.17


def test_sizes_without_a_calibration_get_a_warning(patch_run):
    with pytest.warns(ea.EavaeWarning, match="are larger"):
        ea.score(patch_run, textures(1, 64, seed=5))
    of_one_size = {name: tensor for name, tensor in patch_run._detector.items() if not name.startswith("crops.")}
    released = ea.Run(patch_run.vae, patch_run.settings, patch_run.preparation, patch_run.metrics, None, of_one_size)
    with pytest.warns(ea.EavaeWarning, match="one size"):
        ea.score(released, textures(1, 8, seed=5))


def test_patch_rows_say_where_they_were_cut(cli, patch_run):
    picture = textures(1, 200, seed=6)[0, :10]  # wide enough for its patches to be thinned
    Image.fromarray(picture).save("=wide.png")
    Path("broken.png").write_text("?")
    for name in ("codes.csv", "codes.nc"):
        output = cli("encode", patch_run.path, "=wide.png", "broken.png", "--out", name)
        assert "Encoded 1 images as 64 patches; 1 could not" in output
    table = pd.read_csv("codes.csv")
    assert table["picture"].tolist() == ["./=wide.png"] * 64 + ["broken.png"]
    assert xr.load_dataset("codes.nc")["column"].values.tolist() == table["column"].tolist()
    cut = [picture[row : row + 5, column : column + 5] for row, column in table[["row", "column"]].values[:64]]
    assert ea.encode(patch_run, cut)["z_mean"].values == pytest.approx(
        table.filter(like="z_mean").values[:64], abs=1e-4
    )


def test_refined_encodings_are_the_refined_posterior(cli, whole_run):
    pixels = textures(2, 32, seed=7)
    np.save("two.npy", pixels)
    Path("broken.png").write_text("?")
    cli("encode", whole_run.path, "broken.png", "two.npy", "--refine", "--out", "codes.npz")
    found, x = np.load("codes.npz")["z_std"][1:], as_tensor(pixels)
    assert found == pytest.approx(whole_run.vae.posterior(x, refine=True).z_std.numpy(), rel=1e-3)
    assert found != pytest.approx(whole_run.vae.posterior(x).z_std.numpy(), rel=1e-3)
    assert "No image" in cli("encode", whole_run.path, "broken.png", "--refine", "--out", "codes.npz", status=1)


@pytest.mark.parametrize(
    ("model", "options", "scale_columns"),
    [("lognormal-normal", {"scales": 3}, 3), ("vae-normal", {"likelihood": "student-t"}, 1)],
)
def test_any_number_of_scales(cli, model, options, scale_columns):
    np.save("all.npy", textures(150, 8, seed=8))
    data = ea.load_data("all.npy", size=8)
    ea.fit(ea.build(model, data, network="dense", latents=8, **options), data, steps=2, warm_start=False, out="run")
    assert "Scored 150" in cli("score", "run", "all.npy", "--out", "s.csv", "--page", "p.html")
    for _ in range(2):
        cli("encode", "run", "all.npy", "--out", "codes.csv")
    assert pd.read_csv("codes.csv").filter(like="s_mean").shape == (150, scale_columns)


def test_copies_of_a_held_out_image_count_once(whole_run):
    x = as_tensor(textures(60, 32, seed=9))
    assert len(fit_detector(whole_run.vae, ea.Data(x[:30], x[30:40], x[40:].repeat(3, 1, 1, 1))).calibration) == 20


def test_a_mixtures_surprise_is_a_negative_log_density():
    points = torch.randn(90, 2, dtype=torch.float64) @ torch.tensor([[1.0, 2], [0, 3]]).double()
    exact = -torch.distributions.MultivariateNormal(points.mean(0), points.T.cov(correction=0)).log_prob(points)
    found = Mixture.fit(points, finer_fits=2).surprise(points)
    assert found - found[0] == pytest.approx(exact - exact[0], abs=0.03)


def test_rarity_is_minus_the_log_of_the_share_above_and_keeps_rising():
    knots = fit_rarity(torch.empty(20_000).exponential_())
    assert rarity(torch.tensor([0.5, 2, 4]), knots) == pytest.approx([0.5, 2, 4], rel=0.05)
    assert rarity(torch.tensor([20.0, 200, 2000]), knots).diff().min() > 0
