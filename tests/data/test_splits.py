"""A held-out image is one that was never trained on."""

import logging
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pydicom
import pytest
import skimage.data
import tifffile
import torch
from helpers import REPOSITORY
from PIL import Image
from pydicom.data import get_testdata_file

import pyro_eavae as ea
from pyro_eavae.data.dataset import SPLITS
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.data.sources import describe_source, load_source
from pyro_eavae.data.splits import ResumeState
from pyro_eavae.runs import run_data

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
    with pytest.raises(ea.EavaeError, match="other observations"):
        train(ea.Data(x[20:], x[:10], x[10:20]), out="run", resume=True)


def test_copies_stay_together_and_a_link_adds_nothing():
    for copy in "abc":
        write(f"in/{copy}", range(30))
    os.symlink("c", "in/alias")
    splits = members(ea.load_data("in"))
    assert [(len(split), len(set(split))) for split in splits] == [(63, 21), (9, 3), (18, 6)]
    assert len(set().union(*splits)) == 30


def test_a_picture_that_every_group_holds_is_not_held_out():
    for patient in range(10):
        write(f"in/p{patient}", [200, 2 * patient, 2 * patient + 1])
    with pytest.warns(ea.EavaeWarning, match="3 held-out observations are copies"):
        _, val, test = members(ea.load_data("in", group_by="folder"))
    assert (len(val), len(test), 200 in val + test) == (2, 4, False)


def write_masks(folder, numbers, name="{:03}.png"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        Image.fromarray(picture(number) > 128).save(Path(folder, name.format(number)))


LAYOUTS = {
    "plain": {"train": range(16), "test": range(20, 30)},
    "classes": {
        "Training/train": range(8),
        "Training/car": range(8, 16),
        "Testing/train": range(20, 25),
        "Testing/car": range(25, 30),
    },
    "segmentation": {"scans/train": range(16), "scans/test": range(20, 30), "masks/train": range(16)},
    "suffixed": {"train_images": range(16), "test_images": range(20, 30), "train_masks": range(16)},
    "capitals": {"Train": range(16), "Test": range(20, 30)},
    "prefixed": {"chest-train": range(16), "chest-test": range(20, 30)},
    "prefixed as masks": {"seg_train": range(16), "seg_test": range(20, 30)},
    "masks in masks": {"seg/train": range(16), "seg/test": range(20, 30), "seg/lung_masks": range(16)},
    "only test": {"scans": range(16), "test": range(20, 30)},
    "nested": {"train_data/train": range(16), "train_data/test": range(20, 30)},
    "defects": {
        "bottle/train/good": range(16),
        "bottle/test/crack": range(20, 25),
        "bottle/test/good": range(25, 30),
        "bottle/ground_truth/crack": range(20, 25),
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_folders_own_splits_are_honoured(name, caplog):
    for folder, numbers in LAYOUTS[name].items():
        (write_masks if "masks" in folder or "truth" in folder else write)(f"in/{folder}", numbers)
    with caplog.at_level(logging.INFO, "pyro_eavae"):
        data = ea.load_data("in")
    trained, val, test = members(data)
    assert (sorted(trained + val), len(val), sorted(test)) == (list(range(16)), 2, list(range(20, 30)))
    assert bool(data.labels) == (name == "classes")
    assert not data.test_is_normal
    assert all(folder in caplog.text for folder in LAYOUTS[name])


@pytest.mark.parametrize(
    "names",
    [
        ("mask", "no_mask"),
        ("mask", "bare"),
        ("resistance training", "stress test", "rest"),
        ("images/mask", "images/bare"),
        ("mask_images", "bare_images"),
        ("mask", "face_images"),
        ("train", "car", "label_3", "y"),
        ("valid", "invalid"),
        ("test 1", "test 2", "control"),
    ],
)
def test_a_name_alone_drops_and_swaps_nothing(names):
    for label, folder in enumerate(names):  # each class numbers its files from 0
        Path("in", folder).mkdir(parents=True)
        for number in range(30):
            Image.fromarray(picture(30 * label + number)).save(f"in/{folder}/{number}.png")
    data = ea.load_data("in")
    assert sorted(sum(members(data), [])) == list(range(30 * len(names)))
    assert data.test_is_normal
    assert len(data.labels["train"].unique()) == len(names)
    assert data.class_names == tuple(sorted(Path(name).name for name in names))


def test_masks_and_labels_that_pair_with_pictures_are_left_out():
    write("a/images", range(20), "img_{}.png")
    write("a/masks", range(20), "mask_{:03}.png", side=40)
    write("b", range(20))
    write("b", range(20), "{:03}_mask.png", side=40)
    Path("c").mkdir()
    for name, array in {"x": stack(range(20)), "y": np.eye(20), "masks": stack(range(50, 70))}.items():
        np.save(f"c/{name}.npy", array)
    write("d", range(20), "img_{}.png")
    write_masks("d", range(20), "mask_{}.png")
    write("e/scans", range(20))
    Path("e/masks").mkdir()
    for number in range(20):  # JPEG gives these many more values than two
        disc = np.hypot(*np.mgrid[-128:128, -128:128]) < 20 + number
        Image.fromarray(255 * disc.astype("u1")).save(f"e/masks/{number}.jpg", quality=90)
    for top in "abcde":
        assert sorted(sum(members(ea.load_data(top)), [])) == list(range(20))


@pytest.mark.parametrize("extra", [[], [50]])
def test_a_validation_folder_that_copies_training_is_drawn_anew(extra):
    write("in/train", range(40))
    write("in/val", [*range(40), *extra])
    with pytest.warns(ea.EavaeWarning, match="40 held-out observations are copies"):
        splits = members(ea.load_data("in"))
    assert sorted(sum(splits, [])) == [*range(40), *extra]
    assert list(map(len, splits))[1:] == [4, 8]


def test_an_archive_whose_validation_copies_training_is_refused():
    np.savez("a.npz", train_images=stack(range(9)), val_images=stack(range(9)), test_images=stack(range(9, 18)))
    with pytest.raises(ea.EavaeError, match="only copies"):
        ea.load_data("a.npz")


@pytest.mark.parametrize("own_test", [False, True])
def test_sixty_pictures_hold_out_enough_normal_ones_to_calibrate(own_test):
    write("in/train", range(60))
    write("in/test", range(100, 100 + 5 * own_test))
    data = ea.load_data("in")
    assert len(data.val) + data.test_is_normal * len(data.test) == 20


def write_dicom(path, number, patient):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.PatientID = pydicom.uid.SecondaryCaptureImageStorage, patient
    dataset.set_pixel_data(picture(number), "MONOCHROME2", 8)
    dataset.save_as(path, enforce_file_format=True)


def write_subject(layout, subject):
    """Four related pictures, numbered from 4 × subject."""
    numbers = range(4 * subject, 4 * subject + 4)
    if layout == "stacks":
        tifffile.imwrite(f"in/{subject}.tif", stack(numbers), photometric="minisblack")
    elif layout in ("folders", "folders in classes"):
        write(f"in/{subject % 2 if 'classes' in layout else ''}/p{subject}", numbers)
    else:
        for number in numbers:
            folder = Path("in", str(subject) if layout == "anonymous" else f"visit {number % 4}")
            folder.mkdir(exist_ok=True)
            write_dicom(folder / f"{number}.dcm", number, "anon" if layout == "anonymous" else f"SECRET{subject}")


@pytest.mark.parametrize("layout", ["stacks", "folders", "folders in classes", "patients", "anonymous"])
def test_related_pictures_stay_in_one_split(layout, caplog):
    Path("in").mkdir()
    for subject in range(24):
        write_subject(layout, subject)

    def subjects(**options):
        return [{number // 4 for number in split} for split in members(ea.load_data("in", **options))]

    with caplog.at_level(logging.INFO, "pyro_eavae"):
        assert sum(map(len, subjects())) == 24
    assert caplog.text.count("--group-by") == 1
    assert sum(map(len, subjects(group_by="picture"))) > 24
    data = ea.load_data("in")
    assert bool(data.labels) == (layout in ("folders in classes", "patients"))
    for numbers, split in zip(members(data), SPLITS):
        assert (
            len({(number // 4, group) for number, group in zip(numbers, data.groups[split].tolist())})
            == len(numbers) / 4
        )


@pytest.mark.parametrize("layout", ["patients", "few patients", "folders", "few folders", "names"])
def test_a_subject_in_two_of_the_users_splits_is_not_held_out(layout):
    count = 3 if "few" in layout else 20
    subjects = {"train": range(count), "val": [0, 30, 31], "test": [1, 30, 32]}
    for offset, (split, own) in enumerate(subjects.items()):
        Path("in", split).mkdir(parents=True)
        for subject in own:
            for number in (6 * subject + offset, 6 * subject + offset + 3):
                if "patients" in layout:
                    write_dicom(f"in/{split}/{number}.dcm", number, f"p{subject}")
                else:
                    write(f"in/{split}/p{subject}", [number])
    with pytest.warns(ea.EavaeWarning, match="6 held-out pictures.*left out"):
        data = ea.load_data("in", group_by=r"p\d+" if layout == "names" else None)
    assert [{number // 6 for number in split} for split in members(data)] == [set(range(count)), {30, 31}, {32}]


def test_a_split_that_has_only_training_patients_is_refused():
    for number in range(30):
        (folder := Path("in", "train" if number < 20 else "test")).mkdir(parents=True, exist_ok=True)
        write_dicom(folder / f"{number}.dcm", number, f"p{number % 20}")
    with pytest.raises(ea.EavaeError, match="subjects of its own"):
        ea.load_data("in")
    assert len(ea.load_data("in", group_by="picture").test) == 10


@pytest.mark.parametrize(
    ("name", "count", "words"),
    [
        ("Patient_{}", 10, "grouped by subfolder"),
        ("p{}", 4, "in blocks"),
        ("grade {}", 10, "for classes"),
    ],
)
def test_few_subfolders_are_subjects_if_they_are_named_so(name, count, words, caplog):
    for subject in range(count):
        write(Path("in", name.format(subject)), range(20 * subject, 20 * subject + 20))
    with caplog.at_level(logging.INFO, "pyro_eavae"):
        splits = members(ea.load_data("in"))
    assert words in caplog.text
    assert (sum(len({number // 20 for number in split}) for split in splits) == count) == ("Patient" in name)


def test_a_subject_in_two_classes_stays_together():
    for subject in range(30):
        write(f"in/left/p{subject}", [2 * subject])
        write(f"in/right/p{subject}", [2 * subject + 1])
    assert sum(len({number // 2 for number in split}) for split in members(ea.load_data("in"))) == 30


def test_a_jpeg_copy_stays_with_its_original():
    write("mixed", range(40))
    write("mixed", range(40), "{:03}.jpg")
    data, originals = ea.load_data("mixed"), torch.tensor(stack(range(40)) / 255).float().flatten(1)
    nearest = [torch.cdist(getattr(data, split).flatten(1), originals).argmin(1).unique() for split in SPLITS]
    assert sum(map(len, nearest)) == 40


def test_pictures_beside_the_users_splits_are_refused():
    write("in/train", range(20))
    write("in/test", range(20, 30))
    Path("in/download.zip").write_bytes(b"PK")
    with pytest.warns(ea.EavaeWarning, match="download.zip"):
        ea.load_data("in")
    write("in/more", range(30, 40))
    with pytest.raises(ea.EavaeError, match=r"lie in none.*more \(10 files\)"):
        ea.load_data("in")


def test_defects_do_not_validate():
    for folder, numbers in {"train/good": range(20), "val/good": range(20, 25), "val/crack": range(30, 35)}.items():
        write(f"in/{folder}", numbers)
    with pytest.warns(ea.EavaeWarning, match="crack"):
        assert members(ea.load_data("in"))[1] == list(range(20, 25))


@pytest.mark.parametrize("kind", ["lookup table", "no data", "big-endian palette", "grey table"])
def test_an_older_run_refuses_files_that_it_read_otherwise(kind):
    write("in", range(20))
    if kind == "big-endian palette":
        dataset = pydicom.dcmread(get_testdata_file("examples_palette.dcm"))
        for element in dataset:
            if element.VR == "OW":
                element.value = np.frombuffer(element.value, "u2").byteswap().tobytes()
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRBigEndian
        pydicom.dcmwrite("in/odd", dataset, implicit_vr=False, little_endian=False, force_encoding=True)
    elif kind == "no data":
        tifffile.imwrite("in/odd", picture(50), extratags=[(42113, "s", 0, "50")])
    else:
        table = np.outer([257, 257, 257 * (kind == "grey table")], np.arange(256)).astype("u2")
        tifffile.imwrite("in/odd", picture(50), imagej=True, colormap=table)
    data, older = ea.load_data("in"), ea.load(REPOSITORY / "tests/released/v2-images")
    reloading = run_data.reloading(older.vae.provenance, data.source)
    reloading = reloading._replace(split_record=data.split_record, shape=data.shape)
    if kind == "grey table":
        assert members(load_source(data.source, reloading)) == members(data)
        return
    with pytest.raises(ea.EavaeError, match="odd.*Train the run again"):
        load_source(data.source, reloading)
    with pytest.raises(ea.EavaeError, match="Train the run again"):
        older.prepare("in/odd")


def test_a_run_stores_no_patients_name():
    Path("in").mkdir()
    for subject in range(12):
        write_subject("patients", subject)
    train(ea.load_data("in", group_by="patient"), out="run", detector=False)
    assert not any(b"SECRET" in file.read_bytes() for file in Path("run").iterdir() if file.is_file())


@pytest.mark.parametrize("layout", ["one stack", "three stacks", "one patient", "one large stack"])
def test_too_few_groups_are_cut_into_runs(layout):
    Path("in").mkdir()
    if layout == "one patient":
        for number in range(200):
            write_dicom(f"in/{number}.dcm", number, "one")
    else:
        for name, numbers in enumerate(np.array_split(range(200), 3 if layout == "three stacks" else 1)):
            np.save(f"in/{name}.npy", stack(numbers))
        write("in", range(200, 212) if layout == "one large stack" else [])
    trained, val, test = members(ea.load_data("in"))
    held_out = [number for number in val + test if number < 200]
    beside_training = [number for number in held_out if {number - 1, number + 1} & set(trained)]
    assert 30 <= len(held_out) <= 90
    assert len(beside_training) <= len(held_out) / 4  # drawn one by one, nine in ten would be


def test_a_stack_beside_the_users_test_split_gives_validation_several_runs():
    np.savez("a.npz", x_train=stack(range(200)), x_test=stack(range(200, 220)))
    data = ea.load_data("a.npz")
    assert (len(data.val), len(data.groups["val"].unique())) == (25, 5)


def test_labels_change_no_split_of_a_stack_but_to_give_training_every_class():
    np.save("plain.npy", stack(range(240)))
    np.savez("mixed.npz", images=stack(range(240)), y=np.random.default_rng(0).integers(9, size=240))
    np.savez("sorted.npz", images=stack(range(240)), labels=np.arange(240) // 18)
    assert members(ea.load_data("mixed.npz")) == members(ea.load_data("plain.npy"))
    assert len(ea.load_data("sorted.npz").labels["train"].unique()) == 14


def test_a_stacks_groups_stay_together():
    np.savez("a.npz", images=stack(range(100)), groups=np.arange(100) % 20)
    assert [len({number % 20 for number in split}) for split in members(ea.load_data("a.npz"))] == [14, 2, 4]


def test_two_stacks_of_one_length_are_refused_until_one_is_ignored():
    np.savez("a.npz", target_images=stack(range(20)), outlines=stack(range(20, 40)))
    with pytest.raises(ea.EavaeError, match="unclear which arrays.*--ignore"):
        ea.load_data("a.npz")
    assert sorted(sum(members(ea.load_data("a.npz", ignore="outlines")), [])) == list(range(20))


def test_folders_and_files_can_be_ignored():
    write("in/scans", range(20))
    write("in/scans", range(20, 30), "{}_preview.png")
    write("in/rejected", range(30, 40))
    assert sorted(sum(members(ea.load_data("in", ignore=["rejected", "*_preview.png"])), [])) == list(range(20))
    with pytest.raises(ea.EavaeError, match="none is called rejects"):
        ea.load_data("in", ignore="rejects")


def test_many_subfolders_that_the_users_splits_share_are_classes():
    for label in range(12):
        write(f"in/train/{label}", range(8 * label, 8 * label + 7))
        write(f"in/test/{label}", [8 * label + 7])
    assert len(ea.load_data("in").labels["train"].unique()) == 12


def test_subjects_that_each_split_numbers_anew_stay_whole():
    for subject in range(14):
        write(f"in/train/{subject}", range(8 * subject, 8 * subject + 8))
    for subject in range(12):
        write(f"in/test/{subject}", [200 + subject])
    with pytest.raises(ea.EavaeError, match="--group-by folder"):
        ea.load_data("in")
    train, val, _ = members(ea.load_data("in", group_by="folder"))
    assert {number // 8 for number in train}.isdisjoint(number // 8 for number in val)


def test_split_folders_that_an_archive_has_doubled():
    for label in range(12):
        write(f"in/train/train/kind {label}", range(8 * label, 8 * label + 7))
        write(f"in/test/test/kind {label}", [8 * label + 7])
    assert len(ea.load_data("in").labels["train"].unique()) == 12


def test_the_frames_of_a_file_give_the_same_strips():
    Path("in").mkdir()
    for name in range(3):
        np.save(f"in/{name}.npy", np.stack([picture(4 * name + frame, 64) for frame in range(4)]))
    record = ea.load_data("in", patches=True, size=4, patch_count=2000).split_record
    assert sorted(Counter(record.splits).values()) == [4, 4, 4]


def test_an_archives_covariates_stay_with_their_pictures():
    numbers = {"train": np.arange(40), "test": np.arange(35, 60)}
    arrays = {f"{split}_covariates": own[:, None] / 2 for split, own in numbers.items()}
    np.savez("a.npz", **{split: stack(own) for split, own in numbers.items()}, **arrays)
    with pytest.warns(ea.EavaeWarning, match="5 held-out"):
        data = ea.load_data("a.npz")
    assert [(2 * data.covariates[split][:, 0]).tolist() for split in SPLITS] == members(data)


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
def test_an_archives_labels_are_classes_and_its_masks_are_left_out(key, caplog):
    np.savez("a.npz", **{key: stack(range(24))}, labels=np.arange(24) % 3, masks=stack(range(50, 74)))
    with caplog.at_level(logging.INFO, "pyro_eavae"):
        data = ea.load_data("a.npz")
    assert "Left out as the masks or labels of other pictures: a[masks]." in caplog.text
    assert sorted(sum(members(data), [])) == list(range(24))
    assert data.labels["train"].tolist() == [number % 3 for number in members(data)[0]]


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


def test_going_on_with_ones_own_patches_scales_them_as_new_pictures_are_scaled(trained):
    pixels = skimage.data.camera()
    Image.fromarray(pixels).save("a.png")
    resume = ResumeState(trained.preparation)
    data = load_source(describe_source("a.png", patches=True, patch_count=4000), resume)
    assert data.train.std().item() == pytest.approx(trained.prepare(pixels).std().item(), rel=0.25)
