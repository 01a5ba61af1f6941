"""What `restore` writes, and what it leaves alone."""

import json
import shutil
from pathlib import Path, PureWindowsPath

import numpy as np
import pydicom
import pytest
import skimage.data
import tifffile
from filelock import FileLock
from PIL import ExifTags, Image
from restoration.pictures import CLEAN, NOISY, SIGMA, as_bytes, error

import pyro_eavae as ea
from pyro_eavae.data.formats.io import read_stacks
from pyro_eavae.data.pictures import path_below

COLOUR = skimage.data.astronaut()[60:124, 160:240].astype(float)
SMALL, SMALL_NOISY = CLEAN[40:88, 40:104], NOISY[40:88, 40:104]
pytestmark = pytest.mark.filterwarnings("ignore::pyro_eavae.EavaeWarning")


def write_ct(path, stored):
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(stored, "MONOCHROME2", 12)
    dataset.SOPClassUID, dataset.Modality, dataset.PatientID = pydicom.uid.CTImageStorage, "CT", "someone"
    dataset.RescaleSlope, dataset.RescaleIntercept, dataset.SeriesInstanceUID = 2, -1000, "1.2.3"
    dataset.add_new("PixelPaddingValue", "US", 4000)
    dataset.save_as(path, enforce_file_format=True)


def test_files_come_back_as_they_came(cli, first, rng):
    grey, colour = rng.normal(SMALL, SIGMA), as_bytes(rng.normal(COLOUR, SIGMA))
    deep, stack = (10 * grey + 1000).astype("u2"), np.stack([grey, grey[::-1]])
    Path("in/sub").mkdir(parents=True)
    for name in ("a.png", "a.bmp", "b.pgm", "c.jpg"):
        Image.fromarray(as_bytes(grey)).save(f"in/{name}")
    Image.fromarray(deep).save("in/sub/deep.png")
    Image.fromarray(np.dstack([colour, as_bytes(COLOUR[..., 0])])).save("in/alpha.png")
    tifffile.imwrite("in/z.tif", stack.astype("f4"), imagej=True, resolution=(4, 4), metadata={"axes": "ZYX"})
    np.save("in/floats.npy", stack / 255)
    np.savez("in/set.npz", images=stack.astype("i2"), labels=[3, 4])
    deep[:5] = 4000
    write_ct("in/IM001", deep)
    inputs = {path: path.read_bytes() for path in Path("in").rglob("*") if path.is_file()}
    Path("in/broken.png").write_bytes(b"\x89PNG")

    output = cli("restore", "in", "--out", "in/clean", "--run", first.run.path)
    assert "Restored 10 of 11" in output
    assert "broken.png was not restored" in output
    for path, content in inputs.items():
        assert path.read_bytes() == content
        written = Path("in/clean", path.relative_to("in"))
        before, after = (next(stack.values() for stack in read_stacks(each)) for each in (path, written))
        assert (after.shape, after.dtype, written.read_bytes()[:2]) == (before.shape, before.dtype, content[:2])
        expected = ea.restore(path, run=first.run)[0].restored.mean
        assert np.abs(after - expected).max() <= {".jpg": 3, ".npy": 0, ".tif": 0, "": 1}.get(path.suffix, 0.5)
    assert tifffile.imread("in/clean/sub/deep.sd.tif").mean() == pytest.approx(
        10 * 255 * np.load("in/clean/floats.sd.npy")[0].mean(), rel=0.02
    )
    assert Path("in/clean/a.png.sd.tif").exists()
    assert np.array_equal(np.asarray(Image.open("in/clean/alpha.png"))[..., 3], COLOUR[..., 0])
    assert np.load("in/clean/set.npz")["labels"].tolist() == [3, 4]
    with tifffile.TiffFile("in/clean/z.tif") as tiff:
        assert (tiff.is_imagej, tiff.series[0].axes, tiff.pages[0].resolution) == (True, "ZYX", (4, 4))
    scan = pydicom.dcmread("in/clean/IM001")
    assert (scan.ImageType[0], scan.PatientID, set(scan.pixel_array[:5].flat)) == ("DERIVED", "someone", {4000})
    assert scan.SOPInstanceUID != pydicom.dcmread("in/IM001").SOPInstanceUID
    page = Path("in/clean/report.html").read_text(encoding="utf-8")
    assert page.count("<img") == 41
    assert "broken.png" in json.loads(Path("in/clean/results.json").read_text())["skipped"][0]


def test_masks_are_found_by_name_and_nothing_foreign_is_replaced(cli, first):
    seen = np.ones(SMALL.shape, bool)
    seen[20:28, 20:28] = False
    Path("in/masks").mkdir(parents=True)
    Image.fromarray(as_bytes(SMALL_NOISY) * seen).save("in/<b>.tif")
    Image.fromarray(seen).save("in/masks/<b>.png")
    command = ("restore", "in", "--run", first.run.path, "--mask", "in/masks", "--out")
    for _ in range(2):
        assert "Restored 1 of 1" in cli(*command, "out")
    assert error(tifffile.imread("out/<b>.tif")[~seen], SMALL[~seen]) < 0.5 * error(0, SMALL[~seen])
    assert "<b>" not in Path("out/report.html").read_text(encoding="utf-8")

    assert "one of the inputs" in cli(*command, "in", status=2)
    shutil.copy("in/<b>.tif", "out/<b>.tif")
    assert "left as it is" in cli(*command, "out", status=2)
    Path("other/run").mkdir(parents=True)
    Path("other/run/notes.txt").write_text("mine")
    assert "not a run that restore made" in cli("restore", "in", "--out", "other", status=2)


def test_floats_are_written_where_rounding_would_lose_the_gain(cli, first, rng):
    Path("in").mkdir()
    Image.fromarray(counts := rng.poisson(0.3, (64, 64)).astype("u1")).save("in/dim.png")
    Image.fromarray(as_bytes(SMALL_NOISY)).save("in/bright.png")
    command = ("restore", "in", "--run", first.run.path, "--out")
    assert cli(*command, "out").count("holds floats") == 1
    assert tifffile.imread("out/dim.tif").mean() == pytest.approx(counts.mean(), rel=0.01)
    assert {path.name for path in Path("out").glob("*.png")} == {"bright.png"}
    assert "holds floats" not in cli(*command, "floats", "--float")
    assert np.array_equal(as_bytes(tifffile.imread("floats/bright.tif")), Image.open("out/bright.png"))
    cli(*command, "out", "--float", "--overwrite")
    assert not Path("out/bright.png").exists()


def test_no_data_values_are_missing_and_stay(first):
    scene = SMALL_NOISY.astype("f4")
    scene[10:20, 10:30] = -9999
    tifffile.imwrite("scene.tif", scene, extratags=[(42113, "s", 0, "-9999", True)])
    (result,) = ea.restore("scene.tif", run=first.run, out="out")
    restored, has_data = tifffile.imread("out/scene.tif"), scene != -9999
    assert np.array_equal(restored != -9999, has_data)
    assert np.array_equal(np.isfinite(result.std), has_data)
    assert error(restored[has_data], SMALL[has_data]) < SIGMA / 2


@pytest.mark.parametrize("colour", [255, 0, as_bytes(SMALL)])
def test_a_mask_is_missing_where_it_is_transparent(again, colour):
    seen = np.ones(SMALL.shape, bool)
    seen[20:28, 20:28] = False
    Image.fromarray(np.dstack([np.full(SMALL.shape, colour), 255 * seen]).astype("u1")).save("mask.png")
    assert np.array_equal(again(SMALL_NOISY, masks="mask.png").mean, again(SMALL_NOISY, masks=seen).mean)


def test_a_result_is_replaced_by_a_different_one_only_on_request(first):
    np.save("a.npy", SMALL_NOISY)
    np.save("b.npy", SMALL_NOISY.T)
    ea.restore("a.npy", run=first.run, out="out")
    before = {path: path.read_bytes() for path in Path("out").glob("*.*")}
    for pictures, options in (("b.npy", {}), ("a.npy", {"sigma": 5}), (NOISY, {"run": None})):
        with pytest.raises(ea.EavaeError, match="--overwrite"):
            ea.restore(pictures, **{"run": first.run, "out": "out", **options})
    assert before == {path: path.read_bytes() for path in Path("out").glob("*.*")}
    ea.restore("a.npy", run=first.run, out="out", sigma=5, overwrite=True)
    assert Path("out/a.npy").read_bytes() != before[Path("out/a.npy")]


def test_the_outputs_name_no_folder_of_this_machine(cli, first, tmp_path):
    Path("in/sub").mkdir(parents=True)
    np.save("in/sub/a.npy", SMALL_NOISY)
    Path("in/broken.npz").write_bytes(b"PK")
    cli("restore", Path("in").absolute(), "--out", tmp_path / "out", "--run", first.run.path, "--figure-format", "pdf")
    for name in ("report.html", "results.json"):
        text = (tmp_path / "out" / name).read_text(encoding="utf-8")
        assert "sub/a.npy" in text
        assert "broken.npz" in text
        assert str(tmp_path.parent) not in text
    assert (tmp_path / "out/figures/checks-size.pdf").read_bytes().startswith(b"%PDF")


def test_the_result_has_its_report_without_a_folder(first, tmp_path):
    np.save("a.npy", SMALL_NOISY)
    results = ea.restore(tmp_path / "a.npy", run=first.run)
    assert list(results.report["checks"].figures) == ["size"]
    assert results.report["checks"].table["size"].tolist() == [results[0].checks["size"]]
    assert str(tmp_path) not in results.report.html()


def test_four_channels_are_all_restored(first, rng):
    clean = np.stack([SMALL, SMALL[::-1], SMALL[:, ::-1], 255 - SMALL]) + 100
    tifffile.imwrite("a.tif", rng.normal(clean, SIGMA).astype("u2"), photometric="rgb")  # its default
    ea.restore("a.tif", run=first.run, out="out")
    assert max(map(error, tifffile.imread("out/a.tif"), clean)) < 0.6 * SIGMA
    assert tifffile.imread("out/a.sd.tif").shape == clean.shape


def test_a_clean_file_stays_in_its_format(cli):
    Image.fromarray(clean := np.pad(np.full((30, 30), 200, "u1"), 25)).save("a.png")
    assert "no noise was found" in cli("restore", "a.png", "--out", "out")
    assert np.array_equal(Image.open("out/a.png"), clean)


def test_two_commands_cannot_write_one_folder(first):
    Path("out").mkdir()
    with FileLock("out/.lock"), pytest.raises(ea.EavaeError, match="Another process"):
        ea.restore([SMALL_NOISY], run=first.run, out="out")


def test_a_file_that_cannot_be_written_costs_only_itself(first):
    long_name = "x" * 251 + ".npy"  # its sd file's name is past the limit of 255
    for name in (long_name, "y.npy"):
        np.save(name, SMALL_NOISY)
    failed, written = ea.restore([long_name, "y.npy"], run=first.run, out="out")
    assert "Could not write" in failed.error
    assert written.error is None
    assert {path.name for path in Path("out").glob("*.npy")} == {long_name, "y.npy", "y.sd.npy"}


@pytest.mark.parametrize("is_noisy_at_first", [True, False])
def test_a_file_that_changes_after_training_is_measured_again(first, monkeypatch, is_noisy_at_first):
    np.save("a.npy", SMALL_NOISY if is_noisy_at_first else np.pad(np.ones((30, 30)), 25))

    def train_then_change(sources, settings, out):
        list(sources[0].measured(settings.camera))
        np.save("a.npy", 10 * SMALL_NOISY)
        return first.run if is_noisy_at_first else None

    monkeypatch.setattr("pyro_eavae.api.restore._train", train_then_change)
    if is_noisy_at_first:
        assert ea.restore("a.npy")[0].sigma == pytest.approx(10 * SIGMA, rel=0.1)
    else:
        with pytest.raises(ea.EavaeError, match="changed"):
            ea.restore("a.npy")


def test_with_nothing_restored_no_page_is_written(cli, first):
    for name in ("a.png", "b.png"):
        Path(name).write_bytes(b"\x89PNG")
    output = cli("restore", "a.png", "b.png", "--out", "out", "--run", first.run.path, status=1)
    assert "b.png was not restored" in output
    assert not Path("out").exists()


def test_our_own_outputs_are_not_inputs(first):
    Path("in").mkdir()
    np.save("in/a.npy", SMALL_NOISY)
    ea.restore("in", run=first.run, out="in/clean")
    assert [Path(result.name) for result in ea.restore("in", run=first.run, out="other")] == [Path("in/a.npy")]


def test_pictures_on_two_drives_keep_apart():
    files = [PureWindowsPath(name) for name in ("C:/scans/a.png", "D:/scans/a.png", "//nas/lab/a.png")]
    assert [path_below((), file).as_posix() for file in files] == ["C/scans/a.png", "D/scans/a.png", "naslab/a.png"]
    assert path_below(files[0].parent.parts, files[0]) == Path("a.png")


def test_each_restoration_of_a_scan_is_a_series_of_its_own(first):
    Path("in").mkdir()
    for name, pixels in (("a.dcm", SMALL_NOISY), ("b.dcm", SMALL_NOISY[::-1])):
        write_ct(f"in/{name}", (pixels + 500).astype("u2"))
    scans = [pydicom.dcmread("in/a.dcm")]
    for sigma in (5, 60):
        ea.restore("in", run=first.run, out=f"out{sigma}", sigma=sigma)
        scans += map(pydicom.dcmread, (f"out{sigma}/a.dcm", f"out{sigma}/b.dcm"))
    series = [scan.SeriesInstanceUID for scan in scans]
    assert len({scan.SOPInstanceUID for scan in scans}) == 5
    assert [series.index(each) for each in series] == [0, 1, 1, 3, 3]


def test_a_turned_photo_is_restored_upright_and_stored_as_it_was(first):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(as_bytes(SMALL_NOISY)).save("turned.png", exif=exif)
    (result,) = ea.restore("turned.png", run=first.run, out="out")
    assert error(result.mean, np.rot90(SMALL, -1)) < SIGMA / 2
    with Image.open("out/turned.png") as written:
        assert written.getexif()[ExifTags.Base.Orientation] == 6
        assert error(np.asarray(written), SMALL) < SIGMA / 2
