"""`restore` as a user meets it."""

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image, ImageDraw
from restoration.pictures import CLEAN, NOISY, SIGMA, as_bytes, covered, error
from scipy.ndimage import gaussian_filter

import pyro_eavae as ea
from pyro_eavae.restoration import tiling

COLOUR = skimage.data.astronaut()[60:124, 160:240].astype(float)
any_doubts = pytest.mark.filterwarnings("ignore::pyro_eavae.EavaeWarning")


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
    assert sum(file.stat().st_size for file in run.path.iterdir()) < 500_000  # the patches would take 9 MB
    with pytest.raises(ea.EavaeError, match="keep"):
        run.load_data()
    assert "log p(x)" in repr(ea.ppc(first.run, images=4, replicates=4, temperatures=1))
    with pytest.raises(ea.EavaeError, match="detector"):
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
    monkeypatch.setattr(tiling, "TILE", 80)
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
@pytest.mark.parametrize("sds", [[10, 10, 10, 25], [6, 9, 13, 20, 30]])
def test_each_frame_of_a_stack_has_the_noise_that_it_shows(again, rng, sds):
    clean = CLEAN[20:84, 40:104]
    result = again(np.stack([rng.normal(clean, sd) for sd in sds]))
    assert [frame[0].sd for frame in result.noise] == pytest.approx(sds, rel=0.15)
    assert covered(result, clean).mean((1, 2)).min() > 0.8


@any_doubts
def test_the_intervals_hold_in_a_noisier_part(again, rng):
    result = again(rng.normal(CLEAN, np.where(np.arange(160) < 80, 10, 25)))
    assert covered(result)[:, 80:].mean() > 0.8
    assert np.median(result.std[:, :60]) < 10


def page(paper, ink, mode="L"):
    """Lines of small print, without a margin."""
    draw = ImageDraw.Draw(image := Image.new("L", (120, 100), paper))
    draw.fontmode = mode
    for row in range(9):
        draw.text((0, 11 * row), f"Row {row}: 12.5 mg, in 1,000 of 3 samples"[row:], fill=ink)
    return np.asarray(image)


@pytest.mark.parametrize(
    "clean", [page(230, 20), page(0, 255, "1"), page(255, 0) / 255, skimage.data.shepp_logan_phantom()[::3, ::3]]
)
def test_a_picture_without_noise_comes_back_as_it_is(again, clean):
    with pytest.warns(ea.EavaeWarning, match="no noise was found"):
        results = [*ea.restore([clean]), again(clean)]
    for result in results:
        assert np.array_equal(result.mean, clean)
        assert result.std.max() < 0.002 * np.ptp(clean)
        assert result.sigma == 0
    assert results[0].run is None


@any_doubts
def test_a_clean_pages_hole_is_filled_and_the_rest_stays():
    clean, seen = page(230, 20), np.ones((100, 120), bool)
    seen[40:46, 50:56] = False
    (result,) = ea.restore([clean * seen], masks=seen, steps=100)
    assert np.array_equal(result.mean[seen], clean[seen])
    assert covered(result, clean)[~seen].mean() > 0.6
    assert "fills holes badly" not in "; ".join(result.doubts)


@any_doubts
@pytest.mark.parametrize("sd", [0, 1.2e-4])
def test_sharp_edges_on_a_blank_ground_do_not_derail_the_training(rng, sd):
    clean = np.pad(skimage.data.shepp_logan_phantom()[::4, ::4], 50)
    holes = rng.random(clean.shape) < 0.02
    (result,) = ea.restore([rng.normal(clean, sd)], masks=~holes, steps=200, second_pass=False)
    assert error(result.mean[holes], clean[holes]) < 0.7 * clean.std()
    assert covered(result, clean)[holes].mean() > 0.85


@any_doubts
@pytest.mark.parametrize("clean", [CLEAN / 255 * 30, 255 - CLEAN / 255 * 30], ids=["dark", "bright"])
def test_heavily_clipped_noise_leaves_the_brightness_as_it_was(again, rng, clean):
    result = again(rng.normal(clean, 25).round().clip(0, 255).astype("u1"))
    assert abs((result.mean - clean).mean()) < 0.7


@any_doubts
@pytest.mark.parametrize("sd", [2, 10])
def test_print_is_not_taken_for_noise(again, rng, sd):
    result = again(rng.normal(clean := page(200, 30), sd))
    assert result.sigma == pytest.approx(sd, rel=0.2)
    assert error(result.mean, clean) < sd


@any_doubts
@pytest.mark.parametrize("shape", [(10, 10), (10, 150), (150, 11)])
def test_any_shape(again, shape):
    window = np.s_[: shape[0], : shape[1]]
    assert error(again(NOISY[window], sigma=SIGMA).mean, CLEAN[window]) < 0.6 * SIGMA


@pytest.mark.parametrize(
    ("spoil", "options", "words"),
    [
        (lambda rng: rng.normal(skimage.data.gravel()[:128, :128], 5), {}, "kept as texture"),
        (lambda rng: NOISY + 6 * np.sin(np.add.outer(*2 * [np.arange(len(NOISY))])), {}, "regular wave"),
        (lambda rng: NOISY, {"masks": np.quantile(CLEAN, 0.3) > CLEAN}, "probably inverted"),
        (lambda rng: NOISY + rng.normal(0, 10, (len(CLEAN), 1)), {}, "stripes"),
        (lambda rng: np.pad(np.ones((30, 30)), 25), {}, "no noise was found"),
        (lambda rng: NOISY, {"sigma": SIGMA / 255}, "stated noise"),
        (lambda rng: NOISY, {"sigma": 2 * SIGMA}, "not of the size"),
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
        ([NOISY], {"sigma": 1, "gain": 1}, "not both"),
        ([NOISY], {"offset": 100}, "need its --gain"),
        ([NOISY], {"gain": 1, "offset": 1000}, "no light"),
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
