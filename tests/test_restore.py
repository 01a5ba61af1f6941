"""`restore` as a user meets it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import skimage.data
import tifffile
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

import pyro_eavae as ea
from pyro_eavae.data.files import read_stacks
from pyro_eavae.restoration import tiles

CLEAN = skimage.data.camera()[80:240, 160:320].astype(float)
COLOUR = skimage.data.astronaut()[60:124, 160:240].astype(float)
SMALL = CLEAN[40:88, 40:104]
SIGMA = 20
NOISY = np.random.default_rng(1).normal(CLEAN, SIGMA)
Z_90 = 1.645
any_doubts = pytest.mark.filterwarnings("ignore::pyro_eavae.EavaeWarning")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    (result,) = ea.restore([NOISY], out=tmp_path_factory.mktemp("restored"), steps=200)
    return result


@pytest.fixture
def again(first):
    return lambda picture, **options: ea.restore([picture], run=first.run, **options)[0]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def error(estimate, clean=CLEAN):
    return np.sqrt(np.mean((estimate - clean) ** 2))


def covered(result, clean=CLEAN):
    return np.abs(result.mean - clean) <= Z_90 * result.std


def as_bytes(values):
    return values.clip(0, 255).round().astype("u1")


def test_it_cleans_and_knows_where_it_errs(first):
    assert error(first.mean) < 0.8 * min(error(gaussian_filter(NOISY, width)) for width in (0.7, 1, 1.3))
    assert first.sigma == pytest.approx(SIGMA, rel=0.05)
    assert 0.85 < covered(first).mean() < 0.95
    errors = (first.mean - CLEAN).flat[np.argsort(first.std, axis=None)].reshape(5, -1)
    assert errors[-1].std() > 2.5 * errors[0].std()
    assert not first.doubts


def test_the_scale_and_the_second_pass_each_help(first, again):
    alone = again(NOISY, second_pass=False)
    (twin,) = ea.restore([NOISY], model="vae-normal", steps=200, second_pass=False)
    assert error(first.mean) < 0.97 * error(alone.mean)
    assert error(alone.mean) < 0.85 * error(twin.mean)


def test_the_run_is_a_run_like_any_other(first):
    run = ea.load(first.run.path)
    assert type(run.vae) is ea.EAVAE
    assert np.array_equal(ea.restore([NOISY], run=first.run.path)[0].mean, first.mean)
    assert run.load_data().test.equal(first.run.load_data().test)
    assert "log p(x)" in repr(ea.ppc(run, images=4, replicates=4, temperatures=1))
    assert "verdict" in ea.audit(run, images=5, draws=8, nuts_images=0).facts
    with pytest.raises(ea.EavaeError, match="made by restore"):
        ea.score(run, [as_bytes(CLEAN)])


def test_draws_have_the_stated_moments_and_hang_together(again):
    result = again(NOISY[:40, :56])
    draws = result.draws(40)
    standard = (draws - result.mean) / result.std
    assert (standard.mean(), standard.std()) == pytest.approx((0, 1), abs=0.05)
    assert (standard[:, 1:] * standard[:, :-1]).mean() > 0.2
    assert np.array_equal(result.draws(1)[0], draws[0])
    assert not np.array_equal(result.draws(1, seed=1)[0], draws[0])


@pytest.mark.parametrize(("gain", "offset"), [(1 / 255, 0), (1e-9, 0), (30, -1e7)])
def test_units_do_not_matter(first, again, gain, offset):
    result = again(gain * NOISY + offset)
    assert error((result.mean - offset) / gain, first.mean) < 0.1
    assert error(result.std / gain, first.std) < 0.1


@any_doubts
def test_a_wild_value_spoils_only_its_own_place(first, again):
    noisy = NOISY.copy()
    noisy[:3, :3] = -2e6
    assert error(again(noisy).mean[30:], CLEAN[30:]) == pytest.approx(error(first.mean[30:], CLEAN[30:]), rel=0.03)


def test_photon_noise(again, rng):
    clean = CLEAN / 10
    result = again(rng.poisson(clean).astype("u2"))
    assert result.noise[0][0].slope == pytest.approx(1, rel=0.15)
    assert result.mean.mean() == pytest.approx(clean.mean(), rel=0.01)
    assert 0.85 < covered(result, clean).mean() < 0.97


def test_saturated_pixels_are_not_taken_for_clean(again, rng):
    with pytest.warns(ea.EavaeWarning, match="saturated"):
        result = again(as_bytes(rng.normal(1.5 * CLEAN, 10)))
    assert result.sigma == pytest.approx(10, rel=0.1)
    assert np.median(result.std[CLEAN > 200]) > 10 > np.median(result.std[CLEAN < 150])
    assert result.mean.max() <= 255


def test_holes_are_filled_and_wider_whatever_they_hold(again):
    seen = np.ones(CLEAN.shape, bool)
    for corner in range(5, 150, 12):
        seen[corner : corner + 6, 20:140][:, np.arange(120) % 24 < 6] = False
    result = again(np.where(seen, NOISY, np.nan))
    assert np.array_equal(again(np.where(seen, NOISY, 1e9), masks=[seen]).mean, result.mean)
    assert np.array_equal(again(np.ma.array(NOISY, mask=~seen)).std, result.std)
    assert result.std[~seen].mean() > 1.5 * result.std[seen].mean()
    assert 0.8 < covered(result)[~seen].mean() < 0.98
    assert error(result.mean[~seen], CLEAN[~seen]) < 0.4 * CLEAN.std()


def test_doubt_grows_into_a_large_hole(again):
    noisy = NOISY.copy()
    noisy[50:110, 50:110] = np.nan
    result = again(noisy)
    assert np.isfinite(result.mean).all()
    assert result.std[80, 80] > 0.5 * CLEAN.std()


def test_tiles_leave_no_seam(first, again, monkeypatch):
    monkeypatch.setattr(tiles, "TILE", 80)
    tiled = again(NOISY)
    assert not np.array_equal(tiled.mean, first.mean)
    seam = np.s_[78:82]
    assert error(tiled.mean[seam], CLEAN[seam]) == pytest.approx(error(first.mean[seam], CLEAN[seam]), rel=0.05)
    assert tiled.std[seam].mean() == pytest.approx(first.std[seam].mean(), rel=0.05)


@any_doubts
def test_colour_is_restored_as_one_picture(again, rng):
    noisy = rng.normal(COLOUR, SIGMA)
    together, apart = again(noisy), np.stack([again(noisy[..., channel]).mean for channel in range(3)], -1)
    assert error(together.mean, COLOUR) < 0.9 * error(apart, COLOUR)
    assert np.array_equal(again(torch.tensor(noisy).permute(2, 0, 1)).mean.transpose(1, 2, 0), together.mean)


def test_copied_and_blank_channels_are_no_evidence(first, again):
    result = again(NOISY[..., None] * [1, 0, 1])
    assert error(result.mean[..., 0], first.mean) < 0.5
    assert result.std[..., 2].mean() == pytest.approx(first.std.mean(), rel=0.02)
    assert not result.mean[..., 1].any()


@any_doubts
def test_a_stack_is_restored_frame_by_frame(first, again, rng):
    result = again(np.stack([NOISY, np.zeros_like(NOISY), rng.normal(CLEAN, 5), np.full_like(NOISY, np.nan)]))
    assert np.array_equal(result.mean[0], first.mean)
    assert not result.mean[1].any()
    assert result.noise[2][0].sd == pytest.approx(5, rel=0.1)
    assert np.isnan(result.std[3]).all()


@any_doubts
@pytest.mark.parametrize("shape", [(10, 10), (10, 150), (150, 11)])
def test_any_shape(again, shape):
    window = np.s_[: shape[0], : shape[1]]
    assert error(again(NOISY[window], sigma=SIGMA).mean, CLEAN[window]) < 0.6 * SIGMA


@pytest.mark.parametrize(
    ("spoil", "options", "words"),
    [
        (lambda rng: CLEAN + 3 * SIGMA * gaussian_filter(rng.standard_normal(CLEAN.shape), 0.7), {}, "correlated"),
        (lambda rng: NOISY + rng.normal(0, 10, (len(CLEAN), 1)), {}, "stripes"),
        (lambda rng: gaussian_filter(NOISY, 1), {}, "earlier cleaning"),
        (lambda rng: np.pad(np.ones((30, 30)), 25), {}, "constant almost everywhere"),
        (lambda rng: NOISY, {"sigma": SIGMA / 255}, "stated sigma"),
        (lambda rng: np.where(rng.random(CLEAN.shape) < 0.01, np.nan, CLEAN), {}, "fills holes badly"),
    ],
)
def test_it_warns(again, rng, spoil, options, words):
    with pytest.warns(ea.EavaeWarning, match=words):
        assert again(spoil(rng), **options).doubts


@pytest.mark.parametrize(
    ("pictures", "options", "words"),
    [
        ([np.full((99, 99), 7.0)], {}, "blank"),
        ([NOISY[:9]], {}, "too small"),
        ([NOISY[:40, :40]], {}, "too few to learn from"),
        ([NOISY[:12, :12]], {}, "Give --sigma"),
        ([np.where(CLEAN < 20, -3e38, NOISY)], {}, "stands for missing data"),
        ([NOISY * np.nan], {}, "Every pixel is missing"),
        ([NOISY], {"masks": [np.ones((5, 5), bool)]}, "that of its mask"),
        ([NOISY], {"masks": [CLEAN]}, "only two values"),
        ([NOISY], {"masks": [None, None]}, "2 masks"),
        ([NOISY], {"sigma": 0}, "sigma"),
        ([NOISY], {"run": "run", "steps": 5}, "nothing is trained"),
        ([], {}, "no pictures"),
        ([None], {}, "no picture"),
    ],
)
def test_it_refuses_with_the_reason(pictures, options, words):
    with pytest.raises(ea.EavaeError, match=words):
        ea.restore(pictures, **options)


def test_another_kind_of_run_is_refused(tiny):
    with pytest.raises(ea.EavaeError, match="not made by restore"):
        ea.restore([NOISY], run=ea.fit(ea.build("gamma-laplace", tiny), tiny, steps=1, warm_start=False))


def test_a_bad_picture_keeps_its_place(first):
    with pytest.warns(ea.EavaeWarning, match="picture 0 was not restored"):
        bad, good = ea.restore([np.zeros((50, 50)), NOISY], run=first.run)
    assert np.array_equal(good.mean, first.mean)
    with pytest.raises(ea.EavaeError, match="blank"):
        bad.mean.sum()


def write_ct(path, stored):
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(stored, "MONOCHROME2", 12)
    dataset.SOPClassUID, dataset.Modality, dataset.PatientID = pydicom.uid.CTImageStorage, "CT", "someone"
    dataset.RescaleSlope, dataset.RescaleIntercept = 2, -1000
    dataset.add_new("PixelPaddingValue", "US", 4000)
    dataset.save_as(path, enforce_file_format=True)


@any_doubts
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
    assert page.count("<img") == 40
    assert "already compressed" in page
    assert "broken.png" in json.loads(Path("in/clean/results.json").read_text())["skipped"][0]


@any_doubts
def test_masks_are_found_by_name_and_nothing_foreign_is_replaced(cli, first):
    seen = np.ones(SMALL.shape, bool)
    seen[20:28, 20:28] = False
    Path("in/masks").mkdir(parents=True)
    Image.fromarray(as_bytes(NOISY[40:88, 40:104]) * seen).save("in/<b>.tif")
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
