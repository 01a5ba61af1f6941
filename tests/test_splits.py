"""A held-out image is one that was never trained on."""

import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import pyro_eavae as ea
from pyro_eavae.data.dataset import SPLITS, Source, shuffled_rows
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.data.sources import load_source

pytestmark = pytest.mark.usefixtures("no_figures")

SMALL = ["--model", "vae-normal", "--steps", 2, "--hidden", 4, "--device", "cpu", "--no-tuned"]


def picture(number, side=32):
    """Noise whose first pixel is its number."""
    pixels = np.random.default_rng(number).integers(256, size=(side, side), dtype="u1")
    pixels[0, 0] = number
    return pixels


def write(folder, numbers, name="{:03}.png", side=32):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        Image.fromarray(picture(number, side)).save(Path(folder, name.format(number)))


def stack(numbers):
    return np.stack([picture(number) for number in numbers])


def members(data):
    return [(255 * getattr(data, split)[:][:, 0, 0, 0]).round().long().tolist() for split in SPLITS]


def train(data, **options):
    return ea.fit(ea.build("vae-normal", data, hidden=(4,)), data, steps=2, device="cpu", tuned=False, **options)


def test_names_do_not_decide_the_split():
    write("in", range(40))
    before = members(train(ea.load_data("in"), out="run").load_data())
    os.rename("in/000.png", "in/last.png")
    Image.fromarray(picture(1).astype("u2") * 257).save("in/deep.tif")
    os.remove("in/001.png")
    assert members(ea.load("run").load_data()) == members(ea.load_data("in")) == before
    train(ea.load_data("in"), out="run", resume=True)


def test_changed_data_is_said_and_keeps_its_splits():
    write("in", range(40))
    trained, val, test = members(train(ea.load_data("in"), out="run").load_data())
    write("in", range(40, 50))
    os.remove(f"in/{test[0]:03}.png")
    with pytest.warns(ea.EavaeWarning, match="1 pictures are gone or changed, and 10 are new"):
        assert members(ea.load("run").load_data()) == [trained, val, test[1:]]


def test_other_pictures_under_the_same_names_are_refused_and_the_moved_folder_is_found(cli):
    write("in", range(40))
    cli("svi", *SMALL, "--data", "in", "--out", "run")
    before = members(ea.load("run").load_data())
    os.rename("in", "renamed")
    write("in", range(100, 140))
    assert "other pictures" in cli("analyze", "run", status=1)
    assert "other pictures" in cli("svi", "--resume", "--out", "run", status=1)
    assert members(ea.load("run").load_data("renamed")) == before
    cli("svi", "--resume", "--out", "run", "--data-root", "renamed")


def test_other_tensors_cannot_resume_a_run():
    x = torch.rand(40, 1, 8, 8)
    train(ea.Data(x[:20], x[20:30], x[30:]), out="run")
    train(ea.Data(x[:20].clone(), x[20:30], x[30:]), out="run", resume=True)
    with pytest.raises(ea.EavaeError, match="other images"):
        train(ea.Data(x[20:], x[:10], x[10:20]), out="run", resume=True)


def test_tensors_that_are_trained_on_and_held_out_are_pointed_out():
    x = torch.rand(40, 1, 8, 8)
    with pytest.warns(ea.EavaeWarning, match="5 held-out images are also"):
        train(ea.Data(x[:20], x[20:30], x[15:20]))


def test_a_run_of_format_1_keeps_its_split_by_position():
    write("in", range(40))
    Image.fromarray(picture(99)).save("in/0.gif")  # which that format did not read
    train(ea.load_data("in"), out="run")
    settings = json.loads(Path("run/run.json").read_text())
    del settings["data"]["source"]["rules"], settings["data"]["pictures"]
    settings["data"]["sizes"] = [28, 4, 8]
    Path("run/run.json").write_text(json.dumps(settings))
    order = shuffled_rows(40).tolist()
    expected = [[row for row in order if low <= order[row] < high] for low, high in ((0, 28), (28, 32), (32, 40))]
    assert members(ea.load("run").load_data()) == expected


def test_a_run_of_format_1_goes_on_without_holding_out_what_it_trained_on():
    write("in", range(40))
    data = load_source(Source(name=os.path.abspath("in"), rules=1))
    train(data, out="run")
    settings = json.loads(Path("run/run.json").read_text())
    del settings["data"]["pictures"]
    Path("run/run.json").write_text(json.dumps(settings))
    with pytest.warns(ea.EavaeWarning, match="split again"):
        again = ea.fit(ea.load("run").vae, ea.load_data("in"), steps=2, tuned=False)
    assert list(map(sorted, members(again.load_data()))) == list(map(sorted, members(data)))


def test_copies_stay_together_and_a_link_adds_nothing():
    for copy in "abc":
        write(f"in/{copy}", range(30))
    os.symlink("c", "in/alias")
    with pytest.warns(ea.EavaeWarning, match="60 of 90 images are copies"):
        splits = members(ea.load_data("in"))
    assert [(len(split), len(set(split))) for split in splits] == [(63, 21), (9, 3), (18, 6)]
    assert len(set().union(*splits)) == 30


def test_a_picture_that_every_group_holds_is_not_held_out():
    for patient in range(10):
        write(f"in/p{patient}", [200, 2 * patient, 2 * patient + 1])
    with pytest.warns(ea.EavaeWarning, match="3 held-out images are copies"), pytest.warns(match="kept in one split"):
        _, val, test = members(ea.load_data("in", group_by="folder"))
    assert (len(val), len(test), 200 in val + test) == (2, 4, False)


LAYOUTS = {
    "plain": {"train": range(16), "test": range(20, 30)},
    "classes": {
        "Training/a": range(8),
        "Training/b": range(8, 16),
        "Testing/a": range(20, 25),
        "Testing/b": range(25, 30),
    },
    "segmentation": {"images/train": range(16), "images/test": range(20, 30), "masks/train": range(50, 66)},
    "suffixed": {"train_images": range(16), "test_images": range(20, 30), "train_masks": range(50, 66)},
    "only test": {"scans": range(16), "test": range(20, 30)},
    "mvtec": {
        "bottle/train/good": range(16),
        "bottle/test/good": range(20, 30),
        "bottle/test/crack": range(40, 45),
        "bottle/ground_truth/crack": range(50, 55),
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_folders_own_splits_are_honoured(name, caplog):
    for folder, numbers in LAYOUTS[name].items():
        write(f"in/{folder}", numbers)
    with caplog.at_level(logging.INFO, "pyro_eavae"):
        data = ea.load_data("in")
    trained, val, test = members(data)
    assert (sorted(trained + val), len(val), test) == (list(range(16)), 2, list(range(20, 30)))
    assert bool(data.labels) == (name == "classes")
    assert all(folder in caplog.text for folder in LAYOUTS[name])


@pytest.mark.parametrize("first", ["train", "test tubes"])
def test_classes_are_not_taken_for_splits_or_masks(first):
    for number, folder in enumerate([first, "car", "with_mask", "label_3", "y"]):
        write(f"in/{folder}", range(4 * number, 4 * number + 4))
    write("in/car", [4], "{:03}_mask.png", side=40)
    data = ea.load_data("in")
    assert sorted(sum(members(data), [])) == list(range(20))
    assert len(torch.cat(list(data.labels.values())).unique()) == 5


@pytest.mark.parametrize("keys", [("x_train", "y_train", "x_test", "y_test"), ("trainX", "trainY", "testX", "testY")])
def test_an_archives_own_splits_are_honoured(keys):
    np.savez(
        "a.npz", **dict(zip(keys, [stack(range(16)), np.arange(16) % 2, stack(range(20, 30)), np.eye(2)[[0, 1] * 5]]))
    )
    data = ea.load_data("a.npz")
    trained, val, test = members(data)
    assert (sorted(trained + val), test) == (list(range(16)), list(range(20, 30)))
    assert all(data.labels[split].tolist() == [n % 2 for n in own] for split, own in zip(SPLITS, members(data)))


@pytest.mark.parametrize("key", ["images", "unlabeled"])
def test_an_archives_labels_are_classes_and_its_masks_are_left_out(key):
    np.savez("a.npz", **{key: stack(range(24))}, labels=np.arange(24) % 12, masks=stack(range(50, 74)))
    data = ea.load_data("a.npz")
    assert sorted(sum(members(data), [])) == list(range(24))
    assert data.labels["train"].tolist() == [number % 12 for number in members(data)[0]]


def test_going_on_never_holds_out_what_any_earlier_run_trained_on(cli):
    write("first/train", range(40))
    write("first/test", range(50, 55))
    write("second", range(100, 140))
    write("both", [*range(10, 40), *range(100, 130), *range(200, 210)])
    cli("svi", *SMALL, "--data", "first", "--out", "a")
    cli("svi", "--init", "a", "--steps", 2, "--no-tuned", "--data", "second", "--out", "b")
    cli("svi", "--init", "b", "--steps", 2, "--no-tuned", "--data", "both", "--out", "c")
    a, b, (_, val, test) = (members(ea.load(name).load_data()) for name in "abc")
    assert not {*a[0], *b[0]} & {*val, *test}
    assert not {*a[1], *b[1]} & set(test)
    assert {*a[0], *b[0]} & set(members(ea.load_data("both"))[2])  # as a fresh split would

    with pytest.warns(ea.EavaeWarning, match="split again"):
        again = ea.fit(ea.load("b").vae, ea.load_data("both"), steps=2, tuned=False)
    assert members(again.load_data())[1:] == [val, test]


def test_going_on_keeps_each_scenes_held_out_strips(cli, monkeypatch):
    write("in", range(3), side=64)
    patches = ["--patches", "--size", 4, "--patch-count", 2000]
    cli("svi", *SMALL, *patches, "--data", "in", "--out", "a")
    shutil.copytree("in", "more")
    write("more", range(3, 9), side=64)
    cli("svi", "--init", "a", "--steps", 2, "--no-tuned", "--data", "more", "--patch-count", 2000, "--out", "b")
    monkeypatch.setattr(Preparation, "whiten", lambda _, patches: patches)
    trained = ea.load("a").load_data().train.flatten(1)

    def shared(data):
        return int((torch.cdist(data.test.flatten(1), trained).amin(1) < 0.05).sum())

    assert shared(ea.load("b").load_data()) == 0
    assert shared(ea.load_data("more", patches=True, size=4, patch_count=2000)) > 0
