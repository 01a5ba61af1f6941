import gc
import gzip
import hashlib
import http.server
import pickle
import shutil
import tempfile
import threading
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
import torchvision
from PIL import Image

import pyro_eavae as ea
from pyro_eavae.batching import contrast, join_batches, map_temporary
from pyro_eavae.data import corruptions
from pyro_eavae.data.dataset import MEDMNIST, SPLITS, Source, shuffled_rows
from pyro_eavae.data.datasets import labelled, natural
from pyro_eavae.data.datasets.natural import PAPER_FILE
from pyro_eavae.data.preparation import Preparation, across_domains, conform, cut
from pyro_eavae.data.scenes import patch_data
from pyro_eavae.data.splits import STRIPS, SplitRecord


def test_photos_are_white_on_three_quarters_of_their_components(photos):
    assert photos.test[:64].shape == (64, 1, 12, 12)
    assert photos.test.dtype == torch.float32
    pixels = photos.train.flatten(1)
    variances = torch.linalg.eigvalsh(pixels.T @ pixels / len(pixels))
    assert variances == pytest.approx([0] * 31 + [1] * 113, abs=1e-3)
    assert pixels.mean(1).abs().max() < 1e-3


@pytest.mark.parametrize("splits", [[*STRIPS, STRIPS[0]], ["train", "val", "test"] * 2])
def test_no_pixel_serves_two_splits(splits, monkeypatch):
    monkeypatch.setattr(Preparation, "whiten", lambda _, patches: patches)
    scenes = [partial(torch.clone, scene) for scene in torch.arange(6 * 40 * 100.0).reshape(6, 1, 40, 100)]
    source, record = Source(name="", size=8, patch_count=5000), SplitRecord(list(range(6)), splits)
    data = patch_data(scenes, range(6), source, Preparation("patches"), record, mirror=True)
    used = torch.cat([getattr(data, split).unique() for split in SPLITS])
    assert len(used) == len(used.unique()) > 0.9 * 24_000
    for split in ("val", "test"):
        held_out = torch.cat([read().flatten() for read in data.pictures[split]])
        assert torch.isin(getattr(data, split), held_out).all()
        assert not torch.isin(held_out, data.train).any()


def test_the_patches_mix_the_scenes(monkeypatch):
    monkeypatch.setattr(Preparation, "whiten", lambda _, patches: patches)
    scenes = [partial(torch.clone, number + torch.rand(1, 40, 100) / 2) for number in range(4)]
    source, record = Source(name="", size=4, patch_count=2000), SplitRecord(list(range(4)), list(STRIPS[:4]))
    data = patch_data(scenes, range(4), source, Preparation("patches"), record)
    assert all(data.groups_of(split).equal(getattr(data, split)[:, 0, 0, 0].long()) for split in SPLITS)
    for patches in (data.train[:100], data.test[:100], data.train[shuffled_rows(len(data.train))[:100]]):
        assert patches.floor().unique().tolist() == [0, 1, 2, 3]


def test_the_photographs_are_scikit_images():
    for name in natural.PHOTOS:
        theirs = np.atleast_3d(getattr(skimage.data, Path(name).stem)()) / 255
        grey = theirs @ [0.299, 0.587, 0.114] if theirs.shape[2] == 3 else theirs[..., 0]
        np.testing.assert_allclose(natural._photo(name)[0], grey, atol=1e-6)


def test_named_sets_load_from_a_read_only_root_and_leave_it_alone(root):
    before = sorted(root.rglob("*"))
    mnist, chest = ea.load_data("mnist", root), ea.load_data("chestmnist", root)
    assert [len(getattr(mnist, split)) for split in SPLITS] == [320, 80, 100]
    assert mnist.shape == chest.shape == (1, 32, 32)
    assert mnist.class_names == ("0 - zero", "1 - one", "2 - two")
    assert set(mnist.labels["test"].tolist()) == {0, 1, 2}
    assert chest.labels == {}
    assert ea.load_data(root / "chestmnist.npz").test.equal(chest.test)
    assert ea.load_data("vanhateren", root, size=40, patch_count=4000).shape == (1, 40, 40)
    assert sorted(root.rglob("*")) == before


def test_the_medmnist_names_are_its_two_dimensional_sets(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    from medmnist import INFO

    assert set(MEDMNIST) == {name for name in INFO if not name.endswith("3d")}


def test_colour_medmnist(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(9, 32, 32, 3), dtype="u1")
    arrays = {"images": images, "labels": np.array([["a"], ["b"], ["c"]] * 3)}
    np.savez(
        tmp_path / "bloodmnist.npz", **{f"{split}_{kind}": array for split in SPLITS for kind, array in arrays.items()}
    )
    data = ea.load_data("bloodmnist", tmp_path)
    assert data.test.numpy() == pytest.approx(images.transpose(0, 3, 1, 2) / 255)
    assert data.labels["val"].tolist() == [0, 1, 2] * 3
    assert data.class_names == ("a", "b", "c")


def test_resizing_is_pillows_bilinear_filter():
    pixels = np.random.default_rng(0).random((28, 45), "f4")
    theirs = np.asarray(Image.fromarray(pixels).resize((32, 32), Image.Resampling.BILINEAR))
    assert conform(torch.tensor(pixels)[None, None], (1, 32, 32))[0, 0].numpy() == pytest.approx(theirs, abs=1e-5)


def test_contrast_augmentation_is_the_same_in_any_batch(root):
    base, data = ea.load_data("mnist", root).train, ea.load_data("cmnist", root)
    assert len(data.train) == 10 * len(base)
    assert data.train[[700, 3, -1]].equal(torch.stack([data.train[700], data.train[:5][3], data.train[3199]]))
    x, clean = data.train[:].flatten(1), (base - 0.5).repeat(10, 1, 1, 1).flatten(1)
    factors = (x * clean).sum(1) / clean.square().sum(1)
    assert (x - factors[:, None] * clean).std().item() == pytest.approx(0.25, rel=0.01)
    assert factors.quantile(torch.tensor([0.159, 0.5, 0.841])).log() == pytest.approx([-1, 0, 1], abs=0.1)
    assert data.labels["train"][320:640].equal(data.labels["train"][:320])


@pytest.mark.parametrize("name", ["mnist", "cmnist", "chestmnist"])
def test_shuffling_moves_pixels_between_images_only(root, name):
    shuffled = ea.load_data(f"shuffled-{name}", root).test
    original = ea.load_data(name, root).test[: len(shuffled)]
    assert shuffled.sort(0).values.equal(original.sort(0).values)
    assert torch.cdist(shuffled.flatten(1), original.flatten(1)).min() > 1


def test_corruptions():
    dot = torch.zeros(1, 1, 33, 33)
    dot[..., 16, 16] = 1
    assert (corruptions.blur(dot, 2)[0, 0].sum(0) * (torch.arange(33) - 16) ** 2).sum() == pytest.approx(4, rel=0.01)
    assert contrast(corruptions.blur(dot, 100)) < 1e-6
    noisy = corruptions.add_noise(0.2 + 0.5 * dot, 1)
    assert (noisy.min().item(), noisy.max().item()) == pytest.approx((0.2, 0.7))


def test_domains_are_mapped_by_the_papers_rules():
    x, shape = 3 * torch.randn(50, 1, 8, 8) + 1, (1, 8, 8)
    patches, images, centred = (Preparation(kind) for kind in ("patches", "images", "contrast"))
    standard = (x - x.mean()) / x.std()
    torch.testing.assert_close(across_domains(x, images, patches, shape), standard)
    torch.testing.assert_close(across_domains(x, patches, images, shape), (standard / 6 + 0.5).clamp(0, 1))
    torch.testing.assert_close(across_domains(x.sigmoid(), images, centred, shape), x.sigmoid() - 0.5)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_the_papers_pickle_is_read(tmp_path, protocol):
    images = np.random.default_rng(0).normal(size=(30, 1600))
    content = {"train_images": images, "test_images": np.asfortranarray(images[:7]), "test_labels": np.zeros(7)}
    (tmp_path / PAPER_FILE).write_bytes(pickle.dumps(content, protocol))
    data = ea.load_data("paper-patches", tmp_path)
    assert (len(data.train), len(data.val)) == (24, 6)
    assert data.test.flatten(1).equal(torch.tensor(images[:7]).float())


def test_a_pickle_never_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, ("ran", "w")

    (tmp_path / PAPER_FILE).write_bytes(pickle.dumps({"train_images": Trap()}))
    with pytest.raises(ea.EavaeError, match="asks to run .*open"):
        ea.load_data("paper-patches", tmp_path)
    np.savez("trap.npz", **{f"{split}_images": np.array([Trap()]) for split in SPLITS})
    with pytest.raises(ea.EavaeError, match="plain arrays"):
        ea.load_data("trap.npz")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mnist", "MNIST/raw/t10k-images-idx3-ubyte"),
        ("chestmnist", "chestmnist.npz"),
        ("vanhateren", "vanhateren/imk00001.iml"),
    ],
)
def test_a_cut_off_file_is_named(root, tmp_path, name, file, kept):
    path = shutil.copytree(root, tmp_path / "root") / file
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ea.EavaeError, match=f"{path.name} is cut off"):
        ea.load_data(name, tmp_path / "root")


@pytest.fixture
def served(root, tmp_path, monkeypatch):
    """The libraries' download addresses, pointed at a loopback server of small files."""
    monkeypatch.setenv("HOME", str(tmp_path))
    from medmnist import INFO

    site = tmp_path / "site"
    site.mkdir()
    shutil.copy(root / "chestmnist.npz", site)
    for name in labelled.IDX_FILES:
        (site / f"{name}.gz").write_bytes(gzip.compress((root / "MNIST" / "raw" / name).read_bytes()))
    sums = {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in site.iterdir()}
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=site)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [address])
    monkeypatch.setattr(torchvision.datasets.MNIST, "resources", [item for item in sums.items() if "ubyte" in item[0]])
    monkeypatch.setitem(INFO, "chestmnist", {"url": address + "chestmnist.npz", "MD5": sums["chestmnist.npz"]})
    yield site
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["mnist", "chestmnist"])
def test_a_missing_set_downloads_with_progress(served, root, name, capsys):
    assert ea.load_data(name, "fresh").test.equal(ea.load_data(name, root).test)
    assert "100" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "file"), [("mnist", "train-labels-idx1-ubyte"), ("chestmnist", "chestmnist.npz")])
def test_a_broken_download_leaves_nothing_and_says_what_to_put_where(served, tmp_path, name, file):
    next(served.glob(f"{file}*")).write_bytes(b"half")
    with pytest.raises(ea.EavaeError, match=f"fresh.*Put .*{file}"):
        ea.load_data(name, "fresh")
    assert not [path for path in (tmp_path / "fresh").rglob("*") if path.is_file()]


def test_a_failed_download_of_mnist_names_the_mirror_that_is_alive(monkeypatch):
    def fail(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(torchvision.datasets.MNIST, "download", fail)
    with pytest.raises(ea.EavaeError, match="from https://ossci-datasets"):
        ea.load_data("mnist", "fresh")


def test_real_scenes_have_the_papers_spread_of_contrast(real_data):
    data = ea.load_data("vanhateren", real_data, size=40, patch_count=20_000)
    levels = contrast(data.train).quantile(torch.tensor([0.25, 0.5, 0.75, 0.95]))
    assert levels == pytest.approx([0.52, 0.77, 1.04, 1.47], abs=0.12)


def test_real_mnist(real_data):
    data = ea.load_data("mnist", real_data)
    assert [len(getattr(data, split)) for split in SPLITS] == [48_000, 12_000, 10_000]
    assert data.labels["test"][:5].tolist() == [7, 2, 1, 0, 4]
    assert data.train.mean().item() == pytest.approx(0.1307, abs=0.002)


def test_tiles_cover_a_picture_evenly():
    assert cut(torch.arange(240 * 252.0).reshape(1, 240, 252), (1, 12, 12)).unique().numel() == 240 * 252
    assert cut(torch.arange(756.0).expand(1, 756, 756), (1, 12, 12), 32)[..., 0, 0, 0].unique().diff().max() == 24


def test_options_that_cannot_work_are_refused():
    with pytest.raises(ea.EavaeError, match="at least 360"):
        ea.load_data("photos", patch_count=100)
    with pytest.raises(ea.EavaeError, match="photos reads none"):
        ea.load_data("photos", substitute="other.npz")


@pytest.mark.parametrize("prefix", ["", "shuffled-"])
def test_a_data_name_that_is_also_a_folder_is_refused_with_both_spellings(prefix):
    Path("photos").mkdir()
    np.save("photos/a.npy", np.random.default_rng(0).random((40, 8, 8)))
    with pytest.raises(ea.EavaeError, match=r"\./photos for the folder, or named:photos"):
        ea.load_data(prefix + "photos", root=".")
    assert ea.load_data(prefix + "./photos").shape == ea.load_data(Path("photos")).shape == (1, 32, 32)
    assert ea.load_data(prefix + "named:photos", patch_count=400).source.name == prefix + "photos"


@pytest.mark.parametrize("size", [1, 7, 300])
def test_joined_batches_keep_their_order_and_few_pieces_stay_alive(size):
    rows, alive = torch.arange(300), weakref.WeakValueDictionary()

    def parts():
        for number, batch in enumerate(rows.split(size)):
            assert len(alive) <= 2
            alive[number] = negated = -batch
            yield batch, negated

    first, second = join_batches(parts())
    assert first.tolist() == (-second).tolist() == rows.tolist()


def test_a_temporary_file_outlives_its_mapping():
    """Windows cannot delete a file that is mapped, and closing a temporary file deletes it."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(np.arange(6, dtype="f4").tobytes())
    view = map_temporary(file).view("f4")[2:]
    gc.collect()
    assert (file.closed, view.tolist()) == (False, [2, 3, 4, 5])
    del view
    assert file.closed
