"""Patch models: every pixel is seen, and the false-alarm rate holds at every size of picture."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skimage.data
import torch
import xarray as xr
from helpers import REPOSITORY
from outliers.pictures import crops, fit_patches, flagged, save_each, textures
from PIL import Image

import pyro_eavae as ea
from pyro_eavae.outliers.crops import Tiling


@pytest.mark.parametrize("size", [(5, 5), (10, 10), (15, 20), (32, 32)], ids=str)
def test_the_false_alarm_rate_holds_at_every_crop_size(patch_run, size):
    assert 0.04 < flagged(patch_run, list(textures(300, 32, seed=4)[:, : size[0], : size[1]]), 0.1) < 0.17


def test_larger_pictures_than_any_held_out_are_flagged_no_more_often(patch_run):
    assert flagged(patch_run, textures(60, 48, seed=5), 0.1) <= 0.1


@pytest.mark.parametrize("rows", [slice(205, 210), slice(401, None)], ids=["inside", "margin"])
def test_a_thin_band_across_a_large_picture_is_flagged(patch_run, rows):
    picture = textures(1, 404, seed=6)[0, :, :100]
    assert not flagged(patch_run, picture)
    picture[rows] = 0
    assert flagged(patch_run, picture)


def test_the_patches_cover_every_pixel():
    picture = torch.arange(203 * 11.0).reshape(1, 203, 11)
    tiling = Tiling.of((203, 11), 5)
    assert tiling.cut(picture).unique().equal(picture.flatten())
    assert (tiling.shape, tiling.area) == ((41, 3), 80)


@pytest.mark.parametrize(("count", "side"), [(1, 500), (12, 256), (60, 128)], ids=["bands", "strips", "whole"])
def test_a_few_pictures_of_grass_are_enough_to_flag_gravel(count, side):
    grass = skimage.data.grass()
    run = fit_patches(save_each(crops(grass, count, side, seed=0), Path("grass")), size=12)
    assert flagged(run, crops(skimage.data.gravel(), 10, 128, seed=1)) >= 0.9
    assert flagged(run, crops(grass, 10, 128, seed=2)) <= 0.1


def test_a_reloaded_run_scores_whole_pictures(patch_run):
    run = ea.load(patch_run.path)
    assert flagged(run, skimage.data.brick()[:40, :40])
    assert "smaller than the model's" in ea.score(run, Image.new("L", (4, 4)))["error"].item()


def test_a_detector_that_samples_patches_says_so():
    with pytest.warns(ea.EavaeWarning, match="only some patches"):
        ea.score(ea.load(REPOSITORY / "tests/released/v2-patches"), textures(1, 20, seed=5))


def test_patch_rows_say_where_they_were_cut(cli, patch_run):
    picture = textures(1, 203, seed=6)[0, :11]
    Image.fromarray(picture).save("=wide.png")
    Path("broken.png").write_text("?")
    for name in ("codes.csv", "codes.nc"):
        output = cli("encode", patch_run.path, "=wide.png", "broken.png", "--no-refine", "--out", name)
        assert "Encoded 1 images as 80 patches; 1 could not" in output
    table = pd.read_csv("codes.csv")
    assert table["picture"].tolist() == ["./=wide.png"] * 80 + ["broken.png"]
    assert xr.load_dataset("codes.nc")["column"].values.tolist() == table["column"].tolist()
    cut = [picture[row : row + 5, column : column + 5] for row, column in table[["row", "column"]].values[:80]]
    expected = ea.encode(patch_run, cut, refine=False)["z_mean"].values
    assert np.allclose(table.filter(like="z_mean").values[:80], expected, atol=1e-4)
