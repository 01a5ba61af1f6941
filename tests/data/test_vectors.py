"""Vectors (N, D) from files, for training and as inputs."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

import pyro_eavae as ea
from pyro_eavae.data.dataset import SPLITS
from pyro_eavae.data.sources import describe_source, load_source
from pyro_eavae.data.splits import ResumeState

pytestmark = pytest.mark.usefixtures("no_figures")

ROWS = np.arange(200)
X = np.column_stack([ROWS, np.random.default_rng(0).poisson(300, (200, 6))])  # the first value is the row's number


def members(data):
    return [getattr(data, split)[:, 0].long().tolist() for split in SPLITS]


def train(data, **options):
    return ea.fit(ea.build("gamma-laplace", data), data, steps=3, device="cpu", tuned=False, **options)


@pytest.fixture(scope="module")
def run():
    x = torch.tensor(X / 300).float()
    return train(ea.Data(x[:140], x[140:170], x[170:]))


def test_a_lone_table_is_vectors_and_is_split_in_blocks():
    np.save("x.npy", X)
    data = ea.load_data("x.npy")
    trained, val, test = members(data)
    assert (data.shape, len(val), len(test), data.test_is_normal) == ((7,), 20, 40, True)
    assert data.test.equal(torch.tensor(X[test]).float())
    assert len({row // 10 for row in val + test}) == 6
    assert sorted(trained + val + test) == ROWS.tolist()
    assert len({row // 10 for row in members(ea.load_data("x.npy", group_by="picture"))[2]}) > 6


def test_a_lone_table_is_a_picture_only_for_patches():
    np.save("a.npy", np.random.default_rng(0).random((64, 64)))
    assert ea.load_data("a.npy").shape == (64,)
    assert ea.load_data("a.npy", patches=True, size=4, patch_count=200).shape == (1, 4, 4)
    with pytest.raises(ea.EavaeError, match="taken as vectors.*--patches"):
        ea.load_data("a.npy", size=32)


ARCHIVES = {
    "one array": {"spike_train": X, "covariates_train": ROWS[:, None] / 2},
    "with labels": {"x": X, "y": np.eye(2)[ROWS % 2], "covariates": ROWS / 2},
    "own test": {"x_test": X[150:], "x_train": X[:150], "covariates_train": ROWS[:150] / 2}
    | {"covariates_test": ROWS[150:] / 2},
    "own splits": {split: X[rows] for split, rows in zip(SPLITS, np.split(ROWS, [150, 170]))}
    | {f"{split}_covariates": rows / 2 for split, rows in zip(SPLITS, np.split(ROWS, [150, 170]))},
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_covariates_stay_with_their_rows(name):
    np.savez("a.npz", **ARCHIVES[name])
    data = ea.load_data("a.npz")
    assert [(2 * data.covariates[split][:, 0]).tolist() for split in SPLITS] == members(data)
    assert sorted(sum(members(data), [])) == ROWS.tolist()
    assert data.test_is_normal == (not name.startswith("own"))
    assert data.test_is_normal or min(members(data)[2]) >= 150


@pytest.mark.parametrize("role", ["covariates", "labels"])
def test_training_gets_every_class(role):
    classes = ROWS // 10
    classes[125] = 20  # a class of one row, in a block that would test
    np.savez("a.npz", x=X, **{role: classes})
    data = ea.load_data("a.npz")
    assert getattr(data, role)["train"].unique().tolist() == list(range(21))
    assert (len(data.val), len(data.test)) == (10, 19)


@pytest.mark.parametrize("role", ["y", "covariates"])
def test_classes_do_not_move_the_blocks(role):
    np.save("x.npy", X)
    np.savez("a.npz", x=X, **{role: np.random.default_rng(0).integers(8, size=200)})
    assert members(ea.load_data("a.npz")) == members(ea.load_data("x.npy"))


def test_an_array_called_groups_keeps_them_together():
    np.savez("a.npz", x=X, groups=ROWS % 20)
    assert [len({row % 20 for row in rows}) for rows in members(ea.load_data("a.npz"))] == [14, 2, 4]


def test_an_archives_other_arrays_are_named_or_ignored(caplog):
    np.savez("a.npz", target_counts=X, positions=X[:, :2] / 2, time=ROWS)
    assert ea.load_data("a.npz", ignore="positions").shape == (7,)
    assert "the arrays time." in caplog.text
    with pytest.raises(ea.EavaeError, match="Call its arrays covariates"):
        ea.load_data("a.npz", covariates="positions")


def test_a_run_finds_its_rows_by_their_content_however_they_were_split():
    np.savez("a.npz", target_counts=X[:, :3], positions=X)
    order = np.random.default_rng(0).permutation(200)
    record = ea.Data(X[order[:140]], X[order[140:160]], X[order[160:]]).split_record
    data = load_source(describe_source("a.npz"), ResumeState(None, record, (7,), is_reload=True))
    assert sum(members(data), []) == order.tolist()


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": X, "stimuli": X[:, :2]}, "unclear which arrays.*x, stimuli"),
        ({"x": X, "covariates": ROWS[1:]}, "a row for each"),
        ({"train": X[:150], "test": X[150:], "covariates": ROWS}, "train_covariates"),
        ({"target_counts": X, "positions": X[:, :2]}, "unclear which arrays.*target_counts, positions"),
        ({"x": np.where(X == 7, np.inf, X)}, "infinite.*row 7, column 0"),
        ({"x": X, "groups": ROWS[1:]}, "has groups, but not"),
        ({"x": X[:2]}, "needs 10 rows"),
    ],
)
def test_an_archive_that_cannot_work_says_why(arrays, words):
    np.savez("a.npz", **arrays)
    with pytest.raises(ea.EavaeError, match=words):
        ea.load_data("a.npz")


def test_a_run_reloads_its_vectors_and_refuses_others():
    np.savez("a.npz", x=X / 300, covariates=ROWS % 3)
    data = ea.load_data("a.npz")
    train(data, out="run", detector=False)
    again = ea.load("run").load_data()
    assert again.test.equal(data.test)
    assert again.covariates["test"].equal(data.covariates["test"])
    np.savez("a.npz", x=X / 300, covariates=ROWS % 3 // 2 * 2)
    with pytest.raises(ea.EavaeError, match="covariates"):
        ea.load("run").load_data()
    np.savez("a.npz", x=X / 301, covariates=ROWS % 3)
    with pytest.raises(ea.EavaeError, match="other vectors"):
        ea.load("run").load_data()


def test_each_vector_is_one_input(run):
    x = (X[:50] / 300).astype("f4")
    np.save("x.npy", x)
    np.savez("x.npz", x=x, labels=ROWS[:50])
    for inputs in (
        x,
        torch.tensor(x),
        list(x),
        x.tolist(),
        pd.DataFrame(x),
        TensorDataset(torch.tensor(x)),
        "x.npy",
        "x.npz",
    ):
        assert run.prepare(inputs).equal(torch.tensor(x))
    assert run.prepare(x[0]).shape == (1, 7)
    assert len(ea.encode(run, "x.npy", refine=False)["z_mean"]) == len(ea.score(run, x)) == 50


def test_a_bad_vector_costs_its_own_row(run):
    np.save("a.npy", np.where(X[:3] == 1, np.inf, X[:3] / 300))
    np.save("b.npy", X[:3, :5])
    errors = ea.score(run, ["a.npy", "b.npy"])["error"].tolist()
    assert [bool(error) for error in errors] == [False, True, False, True]
    assert "(N, 7)" in errors[-1]
