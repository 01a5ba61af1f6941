"""Models of whole images and of vectors: what is found, and how often a normal input is flagged."""

import io
import logging
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from outliers.pictures import as_tensor, auroc, fit_images, flagged, save_each, textures
from PIL import Image
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import Adam

import pyro_eavae as ea
from pyro_eavae.data.corruptions import add_noise, blur, shuffle_pixels
from pyro_eavae.observations import Observations
from pyro_eavae.outliers.detector import Detector, check_detectable, fit_detector
from pyro_eavae.outliers.features import measure


def through_jpeg(x):
    files = [io.BytesIO() for _ in x]
    for image, file in zip(x, files):
        Image.fromarray((255 * image[0]).round().byte().numpy()).save(file, "JPEG", quality=50)
    return as_tensor(np.stack([Image.open(file) for file in files]))


FAULTS = {
    "blocks": through_jpeg,
    "too smooth": lambda x: blur(x, 0.5),
    "too rough": lambda x: x + 0.01 * torch.randn_like(x),
    "stripes": lambda x: x + 0.008 * torch.randn_like(x[..., :1]),
}


def test_unusual_images_score_higher(own_run):
    x = own_run.load_data().test
    normal = ea.score(own_run, x)["outlier_score"]
    for unusual in (blur(x, 4), add_noise(x, 0.2), shuffle_pixels(x), 1 - x):
        assert auroc(normal, ea.score(own_run, unusual)["outlier_score"]) > 0.95


@pytest.mark.parametrize("fault", FAULTS)
def test_faint_faults_are_found_that_the_whole_image_hides(whole_run, fault):
    x = as_tensor(textures(64, 32, seed=1))
    sets = (x, FAULTS[fault](x).clamp(0, 1))
    assert auroc(*(ea.score(whole_run, each)["outlier_score"] for each in sets)) > 0.95
    density = Detector.from_tensors(whole_run.detector).density
    assert auroc(*(density.nll(measure(whole_run.vae, Observations(each))) for each in sets)) < 0.9


def test_p_values_are_uniform_for_fresh_normal_images():
    x = torch.rand(5510, 1, 8, 8)
    data = ea.Data(x[:1000], x[1000:3000], x[3000:3010])
    table = ea.score(ea.fit(ea.build("lognormal-normal", data, hidden=(4,)), data, steps=20), x[3010:], 0.1)
    assert table["flagged"].mean() == pytest.approx(0.1, abs=0.025)
    assert table["p_value"].quantile([0.25, 0.5, 0.75]).tolist() == pytest.approx([0.25, 0.5, 0.75], abs=0.04)


@pytest.mark.parametrize("form", ["folder", "tensors"])
def test_outliers_in_a_users_test_split_do_not_calibrate(form):
    normal = textures(400, 16, seed=0)
    foreign = np.random.default_rng(0).integers(256, size=(150, 16, 16), dtype="u1")
    test = np.concatenate([normal[350:], foreign[:50]])
    if form == "folder":
        save_each(normal[:350], Path("scans/train"))
        save_each(test, Path("scans/test"))
        data = ea.load_data("scans", size=16)
    else:
        data = ea.Data(*map(as_tensor, (normal[:300], normal[300:350], test)))
    assert flagged(fit_images(data), foreign[50:]) >= 0.95


def test_a_shrunk_picture_is_also_seen_at_its_own_resolution():
    data = ea.load_data(save_each(textures(300, 64, seed=0), Path("scans")), size=16)
    run, fresh = fit_images(data), textures(200, 64, seed=1)
    assert flagged(run, fresh) < 0.12
    assert flagged(run, data.test) < 0.12  # already shrunk, and so compared with shrunk pictures
    rng = np.random.default_rng(0)
    for fault in (rng.normal(0, 3, (60, 64, 64)), 3.0 * (-1) ** np.arange(64)):
        spoiled = (fresh[:60] + fault).round().clip(0, 255).astype("u1")
        assert flagged(run, spoiled) >= 55 / 60
        assert flagged(run, spoiled[:, 2:, 2:]) >= 55 / 60
        assert flagged(run, run.prepare(spoiled)) < 0.5


@pytest.mark.parametrize("layout", ["stacks", "folders"])
def test_the_rate_holds_when_pictures_come_in_related_groups(layout):
    def subjects(count, frames, seed):
        noise = np.random.default_rng(seed).normal(0, 1, (count, frames, 16, 16))
        return (textures(count, 16, seed)[:, None] + noise).round().clip(0, 255).astype("u1")

    Path("scans").mkdir()
    for number, frames in enumerate(subjects(150, 8, seed=0)):
        if layout == "stacks":
            tifffile.imwrite(f"scans/{number}.tif", frames, photometric="minisblack")
        else:
            save_each(frames, Path(f"scans/patient{number}"))
    assert flagged(fit_images(ea.load_data("scans", size=16)), subjects(400, 1, seed=1)[:, 0]) < 0.1


@pytest.mark.parametrize("count", [25, 60])
def test_a_few_dozen_pictures_are_enough(count):
    run = fit_images(ea.load_data(save_each(textures(count, 16, seed=0), Path("scans")), size=16))
    assert flagged(run, textures(300, 16, seed=1)) < 0.15
    assert flagged(run, np.random.default_rng(0).integers(256, size=(20, 16, 16), dtype="u1")) == 1


def test_too_few_pictures_are_said_to_be_before_training(caplog):
    x = as_tensor(textures(40, 16, seed=0))
    with caplog.at_level(logging.WARNING):
        check_detectable(ea.Data(x[:30], x[30:35], x[35:]))
        assert not caplog.text
        run = fit_images(ea.Data(x[:30], x[30:33], x[33:]))
    assert "Only 3 unrelated" in caplog.text
    with pytest.raises(ea.EavaeError, match=r"lowest rate is 0\.25"):
        ea.score(run, x)


def test_copies_of_a_held_out_image_count_once(whole_run):
    x = as_tensor(textures(60, 32, seed=9))
    tensors = fit_detector(whole_run.vae, ea.Data(x[:30], x[40:].repeat(3, 1, 1, 1), x[30:40]))
    assert Detector.from_tensors(tensors).calibration.lowest_rate == 1 / 21


@pytest.mark.parametrize("form", ["vectors", "one row", "counts"])
def test_vectors_are_scored_and_encoded(form):
    x = torch.randn(1000, 2) @ torch.randn(2, 12) + 0.1 * torch.randn(1000, 12)
    x = {"vectors": x, "one row": x[:, None, None], "counts": torch.poisson(5 * x.sigmoid())}[form]
    data, options = ea.Data(x[:400], x[400:700], x[700:710]), {"likelihood": "poisson"} if form == "counts" else {}
    run = ea.fit(ea.build("lognormal-normal", data, network="dense", latents=3, **options), data, steps=20)
    assert 0.01 < flagged(run, x[710:]) < 0.1
    assert flagged(run, x[710:760] + 40 * (torch.arange(12) == 3)) > 0.9
    assert ea.encode(run, x[710:760], refine=False).sizes["path"] == 50


@pytest.fixture(scope="module")
def table():
    """Columns whose units span eight decades, and a covariate that shifts them all."""
    rng = np.random.default_rng(0)
    site = rng.choice(["north", "south"], 1500)
    values = rng.normal(size=(1500, 2)) @ rng.normal(size=(2, 9)) + rng.normal(0, 0.5, (1500, 9))
    values += 3 * (site == "north")[:, None]
    frame = pd.DataFrame(values * 10.0 ** np.arange(-4, 5), columns=list("abcdefghi"))
    return frame.assign(site=site).set_axis(pd.Index([f"=row {row}" for row in range(1500)], name="subject"))


@pytest.fixture(scope="module")
def table_run(table, tmp_path_factory):
    data = ea.load_data(table[:1100], covariates=["site"])
    return ea.fit(ea.build("lognormal-normal", data, latents=3), data, steps=100, out=tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("column", ["a", "i"])
def test_a_wild_value_is_flagged_whatever_its_columns_units(table_run, table, column):
    new = table[1100:]
    assert 0.01 < flagged(table_run, new) < 0.1
    for sds, least in ((100, 1), (6, 0.9)):
        assert flagged(table_run, new.assign(**{column: new[column] + sds * new[column].std()})) >= least


def test_a_missing_value_is_no_outlier_and_hides_none(table_run, table):
    new = table[1100:].copy()
    new.iloc[:, 1:9] = new.iloc[:, 1:9].mask(np.random.default_rng(0).random((400, 8)) < 0.2)
    scores = ea.score(table_run, new)
    assert scores["error"].eq("").all()
    assert 0.01 < scores["flagged"].mean() < 0.1
    assert flagged(table_run, new.assign(a=new["a"] + 100 * new["a"].std())) == 1
    pd.testing.assert_series_equal(ea.score(table_run, new[7:20])["p_value"], scores["p_value"][7:20])
    new.iloc[0, :9] = np.nan
    assert "no value at all" in ea.score(table_run, new[:2])["error"].iloc[0]


def test_a_tables_columns_go_by_name_and_its_rows_keep_their_index(cli, table_run, table):
    new = table[1100:1120]
    scores, codes = ea.score(table_run, new), ea.encode(table_run, new, refine=False)
    pd.testing.assert_index_equal(scores.index, new.index)
    assert codes["path"].values.tolist() == new.index.tolist()
    shuffled = new[new.columns[::-1]].assign(note="text")
    pd.testing.assert_frame_equal(ea.score(table_run, shuffled), scores)
    assert ea.encode(table_run, shuffled, refine=False).equals(codes)

    shuffled.to_csv("new.csv")
    assert "Scored 20 vectors" in cli("score", table_run.path, "new.csv", "--out", "scores.csv", "--page", "p.html")
    for name in ("codes.csv", "codes.npz", "codes.nc"):
        cli("encode", table_run.path, "new.csv", "--no-refine", "--out", name)
    written, as_text = pd.read_csv("scores.csv"), [f"'{name}" for name in new.index]  # and no formula
    assert written["index"].tolist() == pd.read_csv("codes.csv")["index"].tolist() == as_text
    assert written["outlier_score"].tolist() == pytest.approx(scores["outlier_score"].tolist(), rel=1e-3)
    assert np.load("codes.npz")["z_mean"] == pytest.approx(codes["z_mean"].values, abs=1e-4)


def test_a_model_that_changed_after_its_detector_was_fitted_is_not_scored(whole_run):
    run, x = ea.load(whole_run.path), as_tensor(textures(8, 32, seed=1))
    assert len(ea.score(run, x)) == 8
    SVI(run.vae.model, run.vae.guide, Adam({}), Trace_ELBO()).step(x)
    with pytest.raises(ea.EavaeError, match="changed"):
        ea.score(run, x)


def test_covariates_reach_the_score_and_the_encoding(cli):
    classes = torch.arange(1000) % 2
    x = 4 * classes[:, None] * torch.randn(8).sign() + torch.randn(1000, 8)
    rows = {"train": slice(500), "val": slice(500, 790), "test": slice(790, 800)}
    data = ea.Data(
        *(x[each] for each in rows.values()), covariates={name: classes[each] for name, each in rows.items()}
    )
    run = ea.fit(ea.build("lognormal-normal", data, latents=2), data, steps=200, out="run")
    x, classes = x[800:], classes[800:]
    assert ea.score(run, x, covariates=classes)["flagged"].mean() < 0.1
    assert ea.score(run, x, covariates=1 - classes)["flagged"].mean() > 0.8
    expected = run.vae.posterior(x, refine=False, covariates=classes).z_mean.numpy()
    assert ea.encode(run, x, refine=False, covariates=classes)["z_mean"].values == pytest.approx(expected, abs=1e-5)
    for wrong in (None, classes[:-1], classes.repeat(2)):
        with pytest.raises(ea.EavaeError, match="covariates"):
            ea.score(run, x, covariates=wrong)
    np.savez("new.npz", x=x.numpy(), covariates=classes.numpy())
    assert "Scored 200 vectors" in cli("score", "run", "new.npz", "--out", "s.csv", "--page", "p.html")
    assert "Samples" in cli("sample", "run")


def test_a_run_without_a_detector_says_how_to_get_one(tiny):
    run = ea.fit(ea.build("gamma-laplace", tiny), tiny, steps=2, detector=False)
    with pytest.raises(ea.EavaeError, match="steps=1, detector=True"):
        ea.score(run, tiny.test[:2])
    assert len(ea.score(ea.fit(run.vae, tiny, steps=1, detector=True), tiny.test[:2])) == 2


@pytest.mark.slow
def test_real_scans(real_data):
    with zipfile.ZipFile(real_data / "xrays" / "scans_64.zip") as archive:
        archive.extractall()
    data = ea.load_data("chest-train")
    run = ea.fit(ea.build("lognormal-normal", data), data, steps=120)
    normal = ea.score(run, "chest-test")
    assert 0.02 <= normal["flagged"].mean() <= 0.08
    for other in ("hand", "head-ct"):
        assert auroc(normal["outlier_score"], ea.score(run, other)["outlier_score"]) > 0.98
