import os
import pickle
import shutil
import struct
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
import tifffile
import torch
from PIL import Image

import pyro_eavae as ea
from pyro_eavae.batching import Subset
from pyro_eavae.data.contents import parts_of
from pyro_eavae.data.dataset import SPLITS
from pyro_eavae.data.pictures import find_files
from pyro_eavae.data.preparation import Scaling, conform
from pyro_eavae.files import Outputs

GREY = np.random.default_rng(0).integers(256, size=(20, 30), dtype="u1")
DEEP = GREY.astype("u2") * 257
TWELVE = GREY.astype("u2") * 16


def read_file(path, *scaling):
    return [picture for part in parts_of(str(path)) for picture in part.read(Scaling(*scaling))]


def read(path, *scaling):
    (picture,) = read_file(path, *scaling)
    return picture.pixels if picture.error is None else str(picture.error)


def write_dicom(path, pixels, interpretation="MONOCHROME2", bits=None, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, interpretation, bits or 8 * pixels.itemsize)
    dataset.update(tags)
    dataset.save_as(path, enforce_file_format=True)


def write_png(path, width, height, depth, kind, rows=b""):
    def chunk(name, content):
        return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))

    header = struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, 0)
    Path(path).write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )


def write_turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


FORMS = {
    "plain.png": lambda path: Image.fromarray(GREY).save(path),
    "é clair.PNG": lambda path: Image.fromarray(GREY).save(path),
    "rgb.bmp": lambda path: Image.fromarray(GREY).convert("RGB").save(path),
    "alpha.png": lambda path: Image.fromarray(GREY).convert("RGBA").save(path),
    "grey alpha.png": lambda path: Image.fromarray(GREY).convert("LA").save(path),
    "palette.png": lambda path: Image.fromarray(GREY).convert("P").save(path),
    "lossless.webp": lambda path: Image.fromarray(GREY).save(path, lossless=True),
    "cmyk.tif": lambda path: Image.fromarray(GREY).convert("CMYK").save(path),
    "deep.png": lambda path: Image.fromarray(DEEP).save(path),
    "deep alpha.png": lambda path: write_png(
        path, 30, 20, 16, 4, b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.dstack([DEEP, DEEP | 65535]))
    ),
    "deep.tif": lambda path: Image.fromarray(DEEP).save(path, compression="tiff_lzw"),
    "big-endian.tif": lambda path: tifffile.imwrite(path, DEEP, byteorder=">"),
    "white is zero.tif": lambda path: tifffile.imwrite(path, 255 - GREY, photometric="miniswhite"),
    "deep white is zero.tif": lambda path: tifffile.imwrite(path, 65535 - DEEP, photometric="miniswhite"),
    "float.tiff": lambda path: Image.fromarray((GREY / 255).astype("f4")).save(path),
    "turned.png": write_turned,
    "turned.tif": write_turned,
    "bytes.npy": lambda path: np.save(path, GREY),
    "channel first.npy": lambda path: np.save(path, GREY[None] / 255),
    "rgb.npy": lambda path: np.save(path, np.dstack([GREY] * 3)),
    "double.npz": lambda path: np.savez_compressed(path, picture=GREY / 255),
    "plain.dcm": lambda path: write_dicom(path, GREY),
    "IM0001": lambda path: write_dicom(path, DEEP),
    "inverted.dcm": lambda path: write_dicom(path, 255 - GREY, "MONOCHROME1"),
    "rescaled.dcm": lambda path: write_dicom(path, GREY.astype("u2") + 10, RescaleSlope=257, RescaleIntercept=-2570),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_lossless_form_reads_alike(name):
    FORMS[name](name)
    assert len(find_files(["."])) == 1
    pixels = read(name)
    assert torch.is_tensor(pixels), pixels
    assert pixels.equal(torch.tensor(GREY / 255).float()[None])


def test_sixteen_bit_colour_keeps_its_low_bits():
    pixels = np.random.default_rng(0).integers(65536, size=(6, 7, 3), dtype="u2")
    write_png("a.png", 7, 6, 16, 2, b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    tifffile.imwrite("b.tif", pixels, photometric="rgb")
    tifffile.imwrite("c.tif", pixels, photometric="rgb", compression="zlib")
    for name in ("a.png", "b.tif", "c.tif"):
        assert read(name).equal(torch.tensor(pixels / 65535).float().permute(2, 0, 1))


def test_alpha_is_laid_over_black():
    Image.new("LA", (8, 8), (200, 51)).save("a.png")
    assert read("a.png").unique().item() == pytest.approx(200 / 255 / 5)


def test_an_ambiguous_range_asks_for_the_flag_and_nothing_is_clipped():
    Image.fromarray(TWELVE).save("twelve.png")
    write_dicom("twelve.dcm", TWELVE, bits=12)
    write_dicom("ct.dcm", TWELVE, RescaleSlope=1, RescaleIntercept=-1024)
    np.save("float.npy", GREY.astype(float))
    assert "12 bits stored in 16" in read("twelve.png")
    assert "--intensity-range" in read("float.npy")
    assert "--intensity-range" in read("ct.dcm")
    for pixels in (read("twelve.png", (0, 4095)), read("twelve.dcm"), read("ct.dcm", (-1024, 3071))):
        assert pixels.equal(torch.tensor(TWELVE / 4095).float()[None])
    assert "outside the intensity range 0 to 1000" in read("twelve.png", (0, 1000))


def test_a_stated_range_holds_for_dark_floats_and_yields_to_files_that_say():
    np.save("dark.npy", np.full((8, 8), 0.5))
    assert [read("dark.npy", stated).unique().item() for stated in [(-1, 1), (0, 2), (0, 4095)]] == [0.75, 0.25, 0.5]
    write_dicom("twelve.dcm", np.full((8, 8), 4095, "u2"), bits=12)
    assert read("twelve.dcm", (0, 65535)).unique() == 1


def test_each_frame_is_a_picture():
    frames = np.stack([GREY, 255 - GREY])
    tifffile.imwrite("a.tif", frames, photometric="minisblack")
    write_dicom("b.dcm", frames)
    np.save("c.npy", frames)
    np.savez("d.npz", x=frames, y=np.eye(2, 10))
    for name in ("a.tif", "b.dcm", "c.npy", "d.npz"):
        pictures = read_file(name)
        assert [picture.name for picture in pictures] == [f"{name}[0]", f"{name}[1]"]
        assert torch.cat([picture.pixels for picture in pictures]).numpy() == pytest.approx(frames / 255)


def test_bad_files_say_why(monkeypatch):
    Image.fromarray(GREY).save("cut.png")
    os.truncate("cut.png", 300)
    Path("text.jpg").write_text("not a picture")
    Path("program.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n")
    Path("empty.dcm").touch()
    os.symlink("nowhere", "link.png")
    np.save("nan.npy", np.full((8, 8), np.nan))
    np.save("objects.npy", np.array([{}, {}]))
    np.save("line.npy", np.zeros(9))
    write_png("large.png", 9000, 9000, 8, 0)
    write_png("huge.png", 10**5, 10**5, 8, 0)
    with zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", bytes(2000))
    monkeypatch.setattr("pyro_eavae.data.formats.arrays.ARCHIVE_LIMIT", 1000)
    reasons = {
        "nan.npy": "NaN",
        "line.npy": "no picture",
        "link.png": "broken link",
        "bomb.npz": "past the limit",
    }
    reasons |= dict.fromkeys(["large.png", "huge.png"], "limit of 64 megapixels")
    for file in find_files(["."]):
        assert reasons.get(Path(file).name, "cannot be read") in read(file)


def test_clutter_is_passed_over_and_a_looping_link_ends():
    Path("in/deep/__MACOSX").mkdir(parents=True)
    for name in (".DS_Store", "._a.png", "Thumbs.db", "notes.txt", "deep/__MACOSX/a.png"):
        Path("in", name).write_text("clutter")
    with pytest.raises(ea.EavaeError, match="holds no image files"):
        find_files(["in"])
    Image.fromarray(GREY).save("in/deep/a.JPG", "JPEG")
    os.symlink("..", "in/deep/up")
    assert find_files(["in"]) == ["in/deep/a.JPG"]


def test_a_folder_becomes_three_labelled_splits(folder):
    data = ea.load_data(folder)
    assert data.shape == (1, 32, 32)
    assert [len(getattr(data, split)) for split in SPLITS] == [631, 90, 180]
    first = torch.stack([read(file) for file in sorted((folder / "class 0").iterdir())])
    assert torch.cdist(data.test[data.labels["test"] == 0].flatten(1), first.flatten(1)).amin(1).max() < 0.02


def test_a_large_set_streams_the_same_images(folder, monkeypatch):
    in_memory = ea.load_data(folder)
    monkeypatch.setattr("pyro_eavae.data.folders.IN_MEMORY_LIMIT", 0)
    mapped = ea.load_data(folder)
    assert isinstance(mapped.train, Subset)
    assert pickle.loads(pickle.dumps(mapped)).test[:].equal(in_memory.test)
    runs = [
        ea.fit(ea.build("vae-normal", data, hidden=(4,)), data, steps=3, device="cpu") for data in (in_memory, mapped)
    ]
    assert runs[0].metrics["val_loss"].equals(runs[1].metrics["val_loss"])


@pytest.mark.parametrize("group_by", ["folder", r"(p\d+)/"])
def test_a_patients_images_stay_together(group_by):
    for patient in range(12):
        Path(f"in/p{patient}").mkdir(parents=True)
        for visit in range(4):
            Image.new("RGB", (80 + visit, 70), (patient, 0, 9)).save(f"in/p{patient}/{visit}.png")
    data = ea.load_data("in", group_by=group_by)
    assert data.shape == (3, 64, 64)
    patients = [set((255 * getattr(data, split)[:, 0, 0, 0]).round().tolist()) for split in SPLITS]
    assert sum(map(len, patients)) == len(set.union(*patients)) == 12


def test_training_names_what_it_skips_and_stops_at_an_ambiguous_file(folder):
    shutil.copytree(folder / "class 1", "in")
    Path("in/broken.png").write_text("?")
    with pytest.warns(ea.EavaeWarning, match=r"(?s)Skipped 1 of 183.*broken\.png"):
        ea.load_data("in")
    Image.fromarray(TWELVE).save("in/twelve.png")
    with pytest.raises(ea.EavaeError, match="twelve.png.*--intensity-range"):
        ea.load_data("in")


def test_four_channels_that_tifffile_saved_by_its_defaults_are_trained_on():
    pixels = np.random.default_rng(0).integers(256, size=(12, 32, 32, 4), dtype="u1")
    Path("in").mkdir()
    for number, picture in enumerate(pixels):
        tifffile.imwrite(f"in/{number}.tif", picture)
    data = ea.load_data("in")
    found = torch.cat([getattr(data, split) for split in SPLITS]).sum(0)
    assert found.numpy() == pytest.approx(pixels.sum(0).transpose(2, 0, 1) / 255, abs=1e-4)


def test_too_few_images():
    np.save("few.npy", np.stack([GREY] * 5))
    with pytest.raises(ea.EavaeError, match="has 5 readable images"):
        ea.load_data("few.npy")


def test_no_temporary_file_is_deleted_while_it_is_mapped(folder, monkeypatch):
    opened, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: opened.append(make()) or opened[-1])
    monkeypatch.setattr("pyro_eavae.data.folders.IN_MEMORY_LIMIT", 0)
    data = ea.load_data(folder / "class 0")
    assert not all(file.closed for file in opened)
    del data
    assert all(file.closed for file in opened)


def test_our_outputs_are_not_inputs_unless_they_are_asked_for():
    Path("in/maps").mkdir(parents=True)
    Image.fromarray(GREY).save("in/a.png")
    Outputs(["score"]).write(Path("in/maps/a.png"), Path("in/a.png").read_bytes())
    assert find_files(["in"]) == ["in/a.png"]
    assert find_files(["in/maps"]) == find_files(["in/maps/a.png"]) == ["in/maps/a.png"]


@pytest.mark.parametrize("name", ["files", "stack.npy", "layout.npz"])
def test_pictures_that_were_shrunk_can_be_read_at_their_own_resolution(name):
    stack = np.random.default_rng(0).integers(256, size=(30, 40, 40), dtype="u1")
    np.save("stack.npy", stack)
    np.savez("layout.npz", **{f"{split}_images": part for split, part in zip(SPLITS, np.split(stack, 3))})
    Path("files").mkdir()
    for number, pixels in enumerate(stack):
        Image.fromarray(pixels).save(f"files/{number}.png")
    assert ea.load_data(name).pictures == {}
    data = pickle.loads(pickle.dumps(ea.load_data(name, size=20)))
    for split in SPLITS:
        originals = torch.stack([read() for read in data.pictures[split]])
        assert originals.shape[1:] == (1, 40, 40)
        torch.testing.assert_close(conform(originals, data.shape), getattr(data, split))
