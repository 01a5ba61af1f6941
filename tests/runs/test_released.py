"""Run folders that releases wrote. They and their expected outputs never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import REPOSITORY
from PIL import Image

import pyro_eavae as ea

RELEASED = REPOSITORY / "tests" / "released"
SPLITS = ("train", "val", "test")


def expected_of(name):
    return safetensors.torch.load_file(RELEASED / f"{name}-expected.safetensors")


def as_set(images):
    return {(image * 255).round().byte().numpy().tobytes() for image in images[:]}


@pytest.fixture
def scans():
    """The folder of pictures that `v1-folder` was trained on."""
    for name, pixels in np.load(RELEASED / "v1-folder-pictures.npz").items():
        path = Path("scans", f"{name}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return Path("scans")


@pytest.mark.filterwarnings("ignore::pyro_eavae.EavaeWarning")
@pytest.mark.parametrize(
    "name", ["v1-patches", "v1-images", "v1-folder", "v2-patches", "v2-images", "v3-patches", "v4-patches", "v4-images"]
)
def test_a_released_run_folder_opens_whole(name):
    run, expected = ea.load(RELEASED / name), expected_of(name)
    q, table = run.vae.posterior(expected["x"], refine=False), ea.score(run, expected["pictures"].numpy())
    found = {key: getattr(q, key) for key in ("z_mean", "z_std", "s_mean", "s_std")}
    found["decoded"] = run.vae.decode(q.z_mean, q.s_mean)
    found |= {column: torch.tensor(table[column].to_numpy()).float() for column in ("outlier_score", "elbo", "width")}
    for key, values in found.items():
        tolerance = 2e-3 if key == "elbo" and name.startswith("v2") else 1e-4  # that release rounded it in bf16
        torch.testing.assert_close({key: values}, {key: expected[key]}, rtol=tolerance, atol=tolerance)
    assert len(run.metrics) == run.settings.checks
    if name.endswith("patches"):
        torch.testing.assert_close(run.load_data().test[:4], expected["x"], rtol=1e-3, atol=1e-3)


def test_a_released_run_on_vectors_opens_with_its_data_and_its_history():
    run, expected = ea.load(RELEASED / "v3-vectors"), expected_of("v3-vectors")
    data = run.load_data()
    q = run.vae.posterior(data.test, covariates=data.covariates["test"], refine=False)
    found = {"x": data.test, "covariates": data.covariates["test"], "z_mean": q.z_mean, "s_mean": q.s_mean}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert run.name == "further" and run.settings.parent and run.settings.guide_check


@pytest.mark.parametrize(("is_own", "log"), [(True, False), (True, True), (False, False)])
def test_an_older_run_on_a_users_patches_drops_the_gain_that_it_never_applied(is_own, log):
    """Such a run went on from the photographs. Only they, and scenes that are read as logarithms, had a gain."""
    path = shutil.copytree(RELEASED / "v2-patches", Path("run")) / "run.json"
    content = json.loads(path.read_text())
    content["data"]["log"] = log
    if is_own:
        content["data"]["source"] |= {"name": str(Path("scans").absolute()), "patches": True}
    path.write_text(json.dumps(content))
    assert content["data"]["gain"] > 1
    assert ea.load("run").preparation.gain == (1 if is_own and not log else content["data"]["gain"])


def test_format_1_keeps_its_split_of_a_users_folder(scans):
    data, expected = ea.load(RELEASED / "v1-folder").load_data(scans), expected_of("v1-folder")
    for split in SPLITS:
        assert (getattr(data, split)[:] * 255).round().byte().equal(expected[split])
    assert data.labels["test"].equal(expected["test_labels"])
    assert as_set(ea.load_data(scans, size=8).test) != as_set(data.test)  # today's rules split it otherwise


@pytest.mark.usefixtures("no_figures")
def test_going_on_from_format_1_holds_out_nothing_that_it_trained_on(cli, scans):
    new = ("--data", scans, "--data-root", ".", "--steps", 2, "--no-detector")
    cli("svi", "--init", RELEASED / "v1-folder", *new, "--out", "more")
    data = ea.load("more").load_data()
    assert not as_set(expected_of("v1-folder")["train"] / 255) & (as_set(data.val) | as_set(data.test))


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("name", ["v1-unfinished", "v2-unfinished", "v3-unfinished", "v4-unfinished"])
def test_a_released_checkpoint_resumes(cli, name):
    shutil.copytree(RELEASED / name, "run")
    cli("svi", "--resume", "--out", "run")
    assert ea.load("run").metrics["step"].tolist() == [20, 40]


@pytest.mark.parametrize("name", ["v1-unfinished", "v2-unfinished"])
def test_the_call_that_began_a_released_run_resumes_it(name):
    with pytest.warns(ea.EavaeWarning, match="stopped at step 20"):
        stopped = ea.load(shutil.copytree(RELEASED / name, "run"))
    settings, source = stopped.settings.architecture, stopped.settings.data.source
    data = ea.load_data("photos", size=source.size, patch_count=source.patch_count)
    vae = ea.build(settings.model, data, latents=settings.latents, hidden=settings.hidden, encoder=settings.encoder)
    assert ea.fit(vae, data, out="run", resume=True, detector=False).metrics["step"].tolist() == [20, 40]


@pytest.mark.filterwarnings("ignore::pyro_eavae.EavaeWarning")
def test_a_released_run_of_restore_opens_whole():
    run, expected = ea.load(RELEASED / "v2-restore"), expected_of("v2-restore")
    (result,) = ea.restore([expected["noisy"].numpy()], run=run, sigma=20)
    for name in ("mean", "std"):  # in grey levels: rounding may change which patches are alike
        assert (expected[name] - torch.tensor(getattr(result, name))).abs().mean() < 0.05
    data = run.load_data()
    assert (data.shape, len(data.train), len(data.test)) == ((1, 10, 10), 222, 36)


def test_the_call_that_made_a_released_run_still_loads_it_although_the_default_likelihood_has_changed():
    run = ea.load(shutil.copytree(RELEASED / "v3-vectors", "run"))
    data = run.load_data()
    vae = ea.build("gamma-laplace", data, latents=3, hidden=(8,))
    assert vae.architecture.likelihood == "structured"
    found = ea.load("run", into=vae).vae.posterior(data.test, covariates=data.covariates["test"], refine=False)
    torch.testing.assert_close(found.z_mean, expected_of("v3-vectors")["z_mean"], rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::pyro_eavae.EavaeWarning")
@pytest.mark.parametrize("name", ["v1-patches", "v2-images"])
def test_a_released_run_can_be_saved_again(name):
    run, pictures = ea.load(RELEASED / name), expected_of(name)["pictures"].numpy()
    before = ea.score(run, pictures)
    assert ea.score(ea.load(run.save("again")), pictures).equals(before)
    assert ea.load("again").settings == run.settings


@pytest.mark.filterwarnings("ignore::pyro_eavae.EavaeWarning")
def test_a_released_run_on_a_table_opens_with_its_names_and_holes():
    run, expected = ea.load(RELEASED / "v4-table"), expected_of("v4-table")
    data = run.load_data()
    q = run.vae.posterior(data.test, covariates=data.covariates["test"], refine=False)
    found = {"x": data.test, "z_mean": q.z_mean, "s_mean": q.s_mean}
    found["decoded"] = run.vae.decode(q.z_mean, q.s_mean, covariates=data.covariates["test"])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert (data.columns, data.schema.covariates[0].classes) == (list("abcde"), ("left", "right"))


@pytest.mark.filterwarnings("ignore::pyro_eavae.EavaeWarning")
def test_a_released_structured_likelihood_gives_the_same_density():
    vae, expected = ea.load(RELEASED / "v4-images").vae, expected_of("v4-images")
    found = vae.x_given(expected["z_mean"], expected["s_mean"]).log_prob(expected["x"])
    torch.testing.assert_close(found, expected["log_prob"], rtol=1e-4, atol=1e-3)
