"""From what a user holds to a model's inputs, and back."""

import logging
import os
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest
import skimage.data
import tifffile
import torch
from helpers import digits, same_weights
from PIL import Image
from torch.utils.data import ChainDataset, Dataset, TensorDataset

import pyro_eavae as ea
from pyro_eavae.data.dataset import SPLITS
from pyro_eavae.data.datasets import labelled

pytestmark = pytest.mark.usefixtures("no_figures")

DIGITS = digits(8, classes=2)[0]
UNIT = torch.tensor(DIGITS / 255).float()[:, None]


def split(x, **options):
    return ea.Data(x[:200], x[200:250], x[250:], **options)


def train(data, **options):
    return ea.fit(ea.build("lognormal-normal", data, hidden=(4,)), data, steps=3, device="cpu", tuned=False, **options)


@cache
def bands(channels):
    return np.stack([np.roll(DIGITS, shift, 0) for shift in range(channels)], 1)


def scores(run, inputs, **options):
    table = ea.score(run, inputs, **options)
    assert table["error"].eq("").all(), table["error"].max()
    return table["outlier_score"].tolist()


def test_an_array_a_pillow_image_and_a_file_get_one_score(own_run):
    colour = Image.fromarray(skimage.data.astronaut()[::16, ::16])
    for image in (colour.quantize(16), colour.convert("CMYK"), colour.convert("1"), colour.convert("RGBA")):
        image.save("a.tif")
        array = np.asarray(image.convert("RGB"))
        forms = (image, [image], "a.tif", array, torch.tensor(array / 255).permute(2, 0, 1)[None])
        assert len({scores(own_run, form)[0] for form in forms}) == 1
    assert scores(own_run, np.asarray(colour.convert("RGBA"))) == scores(own_run, colour)


@pytest.mark.parametrize("channels", [2, 4, 5])
def test_any_number_of_channels_trains_and_scores(cli, channels):
    tifffile.imwrite("a.tif", bands(channels), imagej=True, metadata={"axes": "TCYX"})
    cli("svi", "--model", "vae-normal", "--data", "a.tif", "--size", 8, "--steps", 2, "--no-tuned", "--out", "run")
    cli("sample", "run")
    cli("score", "run", "a.tif", "--out", "a.csv", "--page", "a.html")
    run, x = ea.load("run"), bands(channels)[:3]
    assert ea.score(run, run.load_data().test)["flagged"].mean() <= 0.05
    assert scores(run, "a.tif")[:3] == scores(run, x) == scores(run, np.moveaxis(x, 1, 3)) == scores(run, list(x))
    assert ea.score(run, DIGITS[0])["error"].item() == f"It has 1 channel, and the model takes {channels}."


@pytest.mark.filterwarnings("ignore:.*pixels")
@pytest.mark.parametrize(("black", "white"), [(-1, 1), (-1.5, 3.5)])
def test_tensors_that_are_not_from_0_to_1_must_say_their_black_and_white(black, white):
    x = UNIT * (white - black) + black
    assert "pixel_range" in ea.score(train(split(x)), DIGITS[0])["error"].item()
    train(split(x, pixel_range=(black, white)), out="run")
    run = ea.load("run")
    np.save("a.npy", x[0, 0])
    assert scores(run, "a.npy") == scores(run, x[:1])
    torch.testing.assert_close(run.prepare(DIGITS[:5]), x[:5])
    torch.testing.assert_close(run.to_pixels(x[:5]), UNIT[:5])


@pytest.mark.parametrize("row", [0, 1])
def test_one_stray_pixel_changes_nothing(row):
    x = UNIT.clone()
    x[row, 0, 0, 0] = 1.01
    assert split(x).preparation == split(UNIT).preparation


def test_a_masked_picture_is_not_scored_as_if_it_were_whole(own_run):
    assert "NaN" in ea.score(own_run, np.ma.masked_greater(DIGITS[0], 100))["error"].item()


def test_noisy_floats_keep_their_contrast(cli, own_run):
    x = own_run.load_data().test[:4] + 0.1 * torch.randn(4, 1, 32, 32)
    np.save("noisy.npy", x)
    assert "--out-of-range keep" in ea.score(own_run, "noisy.npy")["error"][0]
    cli("encode", own_run.path, "noisy.npy", "--out-of-range", "keep", "--out", "a.npz")
    assert np.load("a.npz")["z_mean"] == pytest.approx(own_run.vae.posterior(x).z_mean.numpy(), abs=1e-4)
    assert scores(own_run, x, out_of_range="clip") == scores(own_run, x.clamp(0, 1))


def test_whitened_patches_go_back_to_pixels(trained):
    picture = skimage.data.camera()[100:124, 200:236]
    patches = torch.tensor(picture / 255).float().reshape(2, 12, 3, 12).transpose(1, 2).reshape(6, 1, 12, 12)
    x = trained.prepare(picture)
    torch.testing.assert_close(trained.prepare(patches), x)
    back = trained.to_pixels(x, picture)
    assert (back - patches).std() < 0.25 * patches.std((1, 2, 3)).mean()  # what whitening drops
    torch.testing.assert_close(trained.preparation.whiten(back * trained.preparation.gain), x, atol=1e-2, rtol=0)
    assert trained.to_pixels(x).mean((1, 2, 3)) == pytest.approx([0.5] * 6, abs=1e-4)
    assert scores(trained, patches) == pytest.approx(scores(trained, x), rel=1e-4)
    with pytest.raises(ea.EavaeError, match="smaller than the model's"):
        trained.prepare(picture[:8])


class Counted(Dataset):
    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += 1
        return Image.fromarray(DIGITS[self.rows[index]]), "a label"


def test_a_dataset_trains_as_its_tensors_do_and_is_read_on_demand():
    data = ea.Data(Counted(range(200)), TensorDataset(UNIT[200:250]), Counted(range(250, len(DIGITS))))
    assert data.test.dataset.reads == 1
    run = train(data, out="run")
    assert run.metrics["val_loss"].equals(train(split(UNIT)).metrics["val_loss"])
    assert scores(run, Counted(range(3))) == scores(run, UNIT[:3])


def test_a_dataset_that_augments_at_random_can_resume():
    generator = np.random.default_rng(0)  # `fit` seeds torch's, which would draw the same in both calls

    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] * generator.random()

    first = train(ea.Data(Noisy(UNIT[:200]), UNIT[200:250], UNIT[250:]), out="run")
    again = train(ea.Data(Noisy(UNIT[:200]), UNIT[200:250], UNIT[250:]), out="run", resume=True)
    assert same_weights(first.vae, again.vae)
    with pytest.raises(ea.EavaeError, match="other"):  # the splits that do not change are still recognised
        train(ea.Data(Noisy(UNIT[:200]), UNIT[200:250].flip(-1), UNIT[250:]), out="run", resume=True)


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        (ChainDataset([]), "have a length"),
        (TensorDataset(torch.rand(9, 8, 8, 3)), r"\(C, H, W\)"),
        (TensorDataset(UNIT[:9]) + TensorDataset(torch.rand(2, 1, 9, 9)), "Item 9"),
    ],
)
def test_a_dataset_that_cannot_work_says_why(dataset, words):
    with pytest.raises(ea.EavaeError, match=words):
        ea.Data(dataset, UNIT[20:30], UNIT[30:])


def test_like_takes_any_data_name():
    assert [split(UNIT, like=name).like for name in ("fashionmnist", "bloodmnist")] == ["mnist", "chestmnist"]
    with pytest.raises(ea.EavaeError, match="one of own, patches"):
        split(UNIT, like="cifar")


@pytest.mark.parametrize("limit", [0, 2**30])
def test_medmnist_sizes_use_the_native_files(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(labelled, "IN_MEMORY_LIMIT", limit)
    images = np.random.default_rng(0).integers(256, size=(3, 4, 64, 64), dtype="u1")
    np.savez_compressed("chestmnist_64.npz", **{f"{name}_images": own for name, own in zip(SPLITS, images)})
    assert ea.load_data("chestmnist", tmp_path, size=64).test[:][:, 0].equal(torch.tensor(images[2] / 255).float())


def test_a_broken_link_costs_one_row(cli, own_run):
    Image.fromarray(DIGITS[0]).save("a.png")
    os.symlink("nowhere", "b.png")
    for paths in (["."], ["a.png", "b.png"]):
        assert "1 could not be read" in cli("score", own_run.path, *paths, "--out", "a.csv")


def test_a_float64_default_changes_nothing():
    def results():
        run = train(split(UNIT.double()), out="run", overwrite=True)
        q = ea.load("run").vae.posterior(UNIT[:2].double())
        return [*scores(run, DIGITS[:2]), *q.width.tolist(), run.to_pixels(run.vae.sample(2)).dtype]

    usual = results()
    torch.set_default_dtype(torch.float64)
    try:
        assert results() == usual
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_folder_name_need_not_be_utf8(cli, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pyro_eavae"), "propagate", False)  # xdist cannot send such a captured log
    folder = os.fsdecode(b"caf\xe9")
    os.mkdir(folder)
    np.save(f"{folder}/a.npy", DIGITS)
    cli("svi", "--model", "vae-normal", "--data", folder, "--size", 8, "--steps", 2, "--no-tuned")
    for _ in range(2):
        cli("encode", f"runs/vae-normal-{folder}", folder, "--out", f"{folder}/codes.nc")
    assert len(ea.load(f"runs/vae-normal-{folder}").load_data().test) == 72


def test_far_more_latents_than_pixels_are_refused_with_the_limit():
    with pytest.raises(ea.EavaeError, match="the limit for .* is 4,096"):
        ea.build("gamma-laplace", split(UNIT), latents=16_384)


def test_a_list_of_files_gives_one_input_for_each(own_run, folder):
    first, second = map(str, sorted(folder.glob("*/*.png"))[:2])
    expected = own_run.prepare([first, second])[[0, 1, 0]]
    for files in ([first, second, first], pd.Series([first, second, first])):
        assert own_run.prepare(files).equal(expected)


def test_a_model_does_not_take_bytes_for_its_floats(own_run):
    with pytest.raises(ea.EavaeError, match="holds bytes"):
        own_run.vae.posterior(torch.zeros(2, 1, 32, 32, dtype=torch.uint8))
