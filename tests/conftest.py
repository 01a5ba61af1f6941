import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from filelock import FileLock
from helpers import digits, write_idx_set, write_scenes
from hypothesis import settings
from PIL import Image

import pyro_eavae as ea
from pyro_eavae.cli import main

REAL_DATA = os.environ.get("EAVAE_DATA")
REAL_DATA = REAL_DATA and Path(REAL_DATA).resolve()
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist would start with the files that have the most tests


def pytest_collection_modifyitems(items):
    """Files with a slow test start first, so that no worker is left alone with one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(autouse=True, scope="session")
def real_data_hidden():
    """Only the tests that ask for it see real data. Hidden at import, it would never reach xdist's workers."""
    os.environ.pop("EAVAE_DATA", None)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Each test runs in its own folder with a fixed seed, and can look up no host but this one."""
    resolve = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            raise OSError(f"tests may not reach {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    for name in [name for name in os.environ if name.lower() in ("http_proxy", "https_proxy", "all_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing, and refining the observations whose values are hidden, are most of the time of a tiny run's report."""
    monkeypatch.setattr("pyro_eavae.report.section.Section.images", [])
    monkeypatch.setattr("pyro_eavae.api.analyze.RUN_HIDDEN", 4)


@pytest.fixture
def small_chunks(monkeypatch):
    """As on a machine with so little memory that even a test's few observations take several chunks."""
    monkeypatch.setattr("pyro_eavae.batching.VALUES_AT_ONCE", 2**11)


@pytest.fixture
def cli():
    def call(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return call


@pytest.fixture(scope="session")
def real_data():
    return REAL_DATA or pytest.skip("set EAVAE_DATA to a folder of real data sets")


@pytest.fixture(scope="session")
def photos():
    return ea.load_data("photos", patch_count=10_000)


@pytest.fixture(scope="session")
def tiny():
    return ea.load_data("photos", size=6, patch_count=1000)


@pytest.fixture(scope="session")
def short_training(photos, tmp_path_factory, pytestconfig):
    """A short real training. Of xdist's workers, the first to ask does it, and each gets a copy."""
    own = tmp_path_factory.mktemp("runs")
    shared = tmp_path_factory.getbasetemp()
    if hasattr(pytestconfig, "workerinput"):
        shared = shared.parent

    def fit(model, out):
        return ea.fit(ea.build(model, photos), photos, steps=700, batch_size=128, out=out, resume=True, device="cpu")

    def copy_of(model, name):
        with FileLock(shared / f"{name}.lock"):
            fit(model, shared / name)
        return fit(model, shutil.copytree(shared / name, own / name))

    return copy_of


@pytest.fixture(scope="session")
def trained(short_training):
    return short_training("gamma-laplace", "gamma")


@pytest.fixture(scope="session")
def twin(short_training):
    return short_training("vae-laplace", "plain")


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """A data root with small files in the real layouts."""
    folder = tmp_path_factory.mktemp("root")
    images, labels = digits(28, classes=3)
    write_idx_set(folder / "MNIST" / "raw", images, labels)
    write_idx_set(folder / "FashionMNIST" / "raw", 255 - images, labels)
    parts = {"train": slice(200), "val": slice(200, 250), "test": slice(250, 300)}
    np.savez(
        folder / "chestmnist.npz",
        **{f"{split}_images": images[rows].transpose(0, 2, 1) for split, rows in parts.items()},
        **{f"{split}_labels": np.zeros((len(images[rows]), 14), "u1") for split, rows in parts.items()},
    )
    write_scenes(folder / "vanhateren", 2)
    return folder


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A user's folder of PNG files, with a subfolder per class."""
    path = tmp_path_factory.mktemp("own")
    for number, (image, label) in enumerate(zip(*digits(32, classes=5))):
        (path / f"class {label}").mkdir(exist_ok=True)
        Image.fromarray(image).save(path / f"class {label}" / f"patient{number // 10}_{number}.png")
    return path


@pytest.fixture(scope="session")
def own_run(folder, tmp_path_factory):
    data, out = ea.load_data(folder), tmp_path_factory.mktemp("runs") / "own"
    return ea.fit(ea.build("lognormal-normal", data, hidden=(8, 16, 16)), data, steps=300, out=out, device="cpu")
