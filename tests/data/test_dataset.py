"""`Data` from a user's own tensors, arrays and Datasets."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import REPOSITORY
from torch.utils.data import TensorDataset

import pyro_eavae as ea
from pyro_eavae.data.dataset import SPLITS, without_leaks

IMAGES = torch.rand(100, 1, 6, 6, generator=torch.Generator().manual_seed(0))
THIRDS = {"train": slice(60), "val": slice(60, 80), "test": slice(80, 100)}


def split(x, **options):
    return ea.Data(*(x[rows] for rows in THIRDS.values()), **options)


def sizes(data):
    return [len(getattr(data, name)) for name in SPLITS]


def sparse_counts(count, rate):
    return torch.poisson(torch.full((count, 8), rate))


@pytest.mark.parametrize("convert", [np.array, pd.DataFrame, lambda x: x.astype(">u2"), lambda x: x.astype("u1")])
def test_vectors_of_counts_are_taken_as_they_are(convert):
    counts = np.random.default_rng(0).integers(250, size=(100, 5))
    data = split(convert(counts))
    assert (data.shape, data.like, data.preparation.kind) == ((5,), "vectors", "vectors")
    assert data.test.equal(torch.tensor(counts[80:]).float())


@pytest.mark.parametrize("pixels", [255 * IMAGES, 4095 * IMAGES, (255 * IMAGES).byte(), (255 * IMAGES).long()])
def test_images_in_a_files_units_are_refused(pixels):
    with pytest.raises(ea.EavaeError, match="from 0 to 1"):
        split(pixels)


def test_images_of_counts_are_taken_as_they_are():
    assert split((20 * IMAGES).long()).train.max() == 19
    assert split((255 * IMAGES).round(), pixel_range=(0, 255)).train.max() == 255


@pytest.mark.parametrize(
    ("values", "dtype", "shape"),
    [(np.arange(100, dtype="u1"), torch.int64, ()), (np.arange(100.0), torch.float32, (1,))],
)
def test_integers_are_classes_and_floats_are_numbers(values, dtype, shape):
    batch = split(IMAGES, covariates={name: values[rows] for name, rows in THIRDS.items()}).observations("val", [1, 3])
    assert (batch.covariates.dtype, batch.covariates.shape[1:]) == (dtype, shape)
    assert batch.covariates.flatten().tolist() == [61, 63]
    assert batch.values.equal(IMAGES[[61, 63]])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"test": torch.zeros(19).long()}, r"should be \(20,\)"),
        ({"test": torch.zeros(20)}, r"should be \(20,\)"),
        ({"test": -torch.ones(20).long()}, "counted from 0"),
        ({"test": torch.full((20, 1), torch.nan)}, "finite"),
        ({"test": ["a"] * 20}, "numbers"),
        ({"other": torch.zeros(20)}, '"train", "val" and "test"'),
    ],
)
def test_covariates_that_do_not_fit_are_refused(change, words):
    with pytest.raises(ea.EavaeError, match=words):
        split(IMAGES, covariates={name: torch.zeros(100).long()[rows] for name, rows in THIRDS.items()} | change)


@pytest.mark.parametrize("wrap", [torch.clone, TensorDataset])
@pytest.mark.parametrize("x", [IMAGES, IMAGES.flatten(1), (9 * IMAGES).flatten(1).round()])
def test_held_out_copies_are_left_out_with_their_covariates(x, wrap):
    rows = {"train": torch.arange(50), "val": torch.arange(40, 70), "test": torch.arange(65, 100)}
    with pytest.warns(ea.EavaeWarning, match="15 held-out observations are copies"):
        data = without_leaks(ea.Data(*(wrap(x[own]) for own in rows.values()), covariates=rows, labels=rows))
    batches = [data.observations(name) for name in SPLITS]
    assert torch.cat([batch.values for batch in batches]).equal(x)
    assert torch.cat([batch.covariates for batch in batches]).tolist() == list(range(100))
    assert data.labels["test"].equal(data.covariates["test"])


@pytest.mark.parametrize("kind", ["images", "with blanks", "counts", "dataset"])
def test_one_set_for_all_splits_is_refused(kind):
    x = {"images": IMAGES, "with blanks": torch.cat([IMAGES, 0 * IMAGES]), "dataset": TensorDataset(IMAGES)}.get(kind)
    x = sparse_counts(500, 0.7) if x is None else x
    with pytest.raises(ea.EavaeError, match="its own"):
        ea.Data(x, x, x)


@pytest.mark.parametrize("rate", [0.05, 0.2, 0.5, 1.0, 2.0])
def test_counts_that_repeat_by_chance_stay(rate):
    for count in (100, 2000):
        assert sizes(ea.Data(*sparse_counts(3 * count, rate).split(count))) == [count] * 3


def test_blank_frames_stay():
    assert sizes(split(IMAGES * (torch.arange(100) % 4 > 0)[:, None, None, None])) == [60, 20, 20]


def test_what_an_earlier_run_trained_on_is_not_held_out():
    earlier = ea.Data(IMAGES[75:85], IMAGES[:5], IMAGES[5:10]).split_record.known()
    with pytest.warns(ea.EavaeWarning, match="10 held-out"):
        assert sizes(without_leaks(split(IMAGES), earlier)) == [60, 15, 15]


@pytest.mark.slow
def test_no_file_format_is_imported_until_a_file_is_read():
    program = """
import sys, pyro_eavae as ea
ea.Data, ea.load_data
heavy = ("pyro_eavae.data.formats", "tifffile", "imagecodecs", "pydicom", "torchvision", "skimage",
    "PIL.PngImagePlugin")
print([name for name in heavy if name in sys.modules])
ea.load_data("photos", size=6, patch_count=1000)
print([name for name in heavy if name in sys.modules])
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["[]", "['skimage', 'PIL.PngImagePlugin']"]
