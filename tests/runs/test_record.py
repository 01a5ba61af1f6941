"""What a run says of itself and of its data, and what it measures once it is trained."""

from dataclasses import replace

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from helpers import random_data

import pyro_eavae as ea
from pyro_eavae.data.inputs import Prepared
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.infer.guide_check import GuideCheck
from pyro_eavae.runs.chunks import observations_of, prepared_chunks, size_of
from pyro_eavae.runs.manifest import learned_priors
from pyro_eavae.runs.plan_run import plan_run
from pyro_eavae.runs.run import load_shared_data

SPLITS = ("train", "val", "test")
DATA = random_data((1, 3, 3), count=24)


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    """What each guide was checked on."""
    calls = []

    def check_guide(vae, batch):
        calls.append((vae.decoder.weight.detach().clone(), batch))
        return GuideCheck(passed=False)

    monkeypatch.setattr("pyro_eavae.api.fit.check_guide", check_guide)
    return calls


def model(data=DATA, name="vae-normal", **options):
    usual = {"network": "dense", "encoder": "mean-field", "hidden": (4,), "latents": 2, "sigma": 1}
    return ea.build(name, data, **usual | options)


def train(data=DATA, vae=None, **options):
    usual = {"steps": 1, "detector": False, "device": "cpu", "warm_start": False, "tuned": False, "fading": 0}
    return ea.fit(vae or model(data), data, **usual | options)


def test_the_guide_is_checked_on_validation_rows_from_end_to_end_with_all_that_is_known_of_them(checked):
    x = torch.randn(350, 4)
    x[::7, 1] = torch.nan
    parts = x.split([30, 300, 20])
    data = ea.Data(*parts, covariates={split: torch.arange(len(each)) * 1.0 for split, each in zip(SPLITS, parts)})
    run = train(data)
    ((weight, batch),) = checked
    rows = batch.covariates.flatten().long()
    assert (rows[0], rows[-1]) == (0, 299) and 30 < len(rows.unique()) == len(rows) < 300
    torch.testing.assert_close(batch.values, data.val[rows], equal_nan=True)
    assert batch.mask.equal(~data.val[rows].isnan())
    assert weight.equal(run.vae.decoder.weight)


def test_every_option_of_fit_is_in_the_saved_plan():
    options = {"steps": 2, "batch_size": 7, "learning_rate": 0.03, "rate_schedule": "constant", "weight_decay": 0.2}
    options |= {"clip_norm": 5, "fading": 0, "check_every": 3, "check_images": 4, "patience": 6, "seed": 8}
    options |= {"beta_z": ea.Anneal(start=2, end=3), "beta_s": ea.Anneal(end=4), "warm_start": False, "tuned": False}
    train(out="run", **options)
    settings = ea.load("run").settings
    assert dict(settings.plan) == options
    assert (settings.data.sizes, settings.has_detector, settings.checks) == ((24, 13, 12), False, 1)


def test_a_runs_id_follows_its_settings_its_first_weights_and_its_data():
    def run_id(data=DATA, seed=0, **options):
        return plan_run(model(seed=seed), data, options).settings.run_id

    other = replace(DATA, test=DATA.test.flip(0))
    assert run_id() == run_id(variant="named")
    assert len({run_id(), run_id(seed=1), run_id(steps=7), run_id(other)}) == 4


def test_a_preparation_comes_back_from_the_folder_and_undoes_a_batch_of_any_depth():
    whitening = torch.eye(9) + 0.1 * torch.randn(9, 9)
    train(replace(DATA, preparation=Preparation("patches", True, 2.5, whitening)), out="patches")
    found = ea.load("patches").preparation
    assert (found.kind, found.log, found.gain) == ("patches", True, 2.5) and found.whitening.equal(whitening)

    train(replace(DATA, pixel_range=(-1, 3)), out="unscaled")
    run, x = ea.load("unscaled"), torch.rand(2, 5, 1, 3, 3)
    torch.testing.assert_close(run.to_pixels(x), (x + 1) / 4)
    with pytest.raises(ea.EavaeError, match="model's images are"):
        run.to_pixels(x[..., :2])


def test_a_stated_range_reaches_both_the_way_in_and_the_way_back():
    run = train(replace(DATA, preparation=Preparation("patches", whitening=torch.eye(9))))
    picture = np.random.default_rng(0).uniform(0, 60, (6, 9))
    reading = {"intensity_range": (10, 50), "out_of_range": "clip"}
    patches = torch.tensor((picture - 10) / 40).float().clamp(0, 1)
    patches = patches.view(2, 3, 3, 3).transpose(1, 2).reshape(6, 1, 3, 3)
    x = run.prepare(picture, **reading)
    torch.testing.assert_close(run.to_pixels(x, picture, **reading), patches)
    with pytest.raises(ea.EavaeError, match="give 6 patches"):
        run.to_pixels(x[:1], picture, **reading)


@pytest.mark.filterwarnings("ignore:.*no closed form")
def test_a_name_spells_out_only_the_prior_that_was_swapped():
    def name(**priors):
        return train(vae=model(name="lognormal-normal", **priors)).name.split("-")

    scale, latent = name(scale_prior=dist.Exponential(2.0))
    assert (scale[:11], latent) == ("Exponential", "normal")
    scale, latent = name(latent_prior=dist.Normal(0.0, 2.0))
    assert (scale, latent[:7]) == ("lognormal", "Normal(")


def test_a_learned_prior_is_listed_by_its_values_or_by_their_range():
    def listed(scales):
        prior = dist.Normal(0.0, torch.tensor(scales))
        return learned_priors(model(latent_prior=prior, latents=len(scales), learn_prior="z"))["z"]["scale"]

    assert listed([0.5, 1.25]) == "0.5, 1.25"
    assert listed([3.0, 0.5, 7.0] + [1.0] * 17) == "20 values from 0.5 to 7"


def test_kept_data_has_its_groups_and_its_kind():
    groups = {split: 100 * n + torch.arange(len(getattr(DATA, split))) // 3 for n, split in enumerate(SPLITS)}
    train(data := replace(DATA, groups=groups, like="cmnist", pixel_range=(-1, 3)), out="run", keep_data=True)
    again = ea.load("run").load_data()
    assert all(again.groups[split].equal(groups[split]) for split in SPLITS)
    assert (again.like, again.preparation.levels) == ("cmnist", (-1, 3))
    assert again.split_record.has_same_pictures(data.split_record)


def test_runs_share_their_data_only_if_it_is_the_same():
    for name, data in (("a", DATA), ("b", DATA), ("c", replace(DATA, test=1 - DATA.test))):
        train(data, out=name, keep_data=True)
    load_shared_data(runs := [ea.load(name) for name in "abc"])
    first, same, other = (run.load_data() for run in runs)
    assert first is same
    assert other.test.equal(1 - DATA.test)


def test_a_model_of_other_settings_is_not_filled_although_its_weights_would_fit():
    train(out="run")
    with pytest.raises(ea.EavaeError, match="another model: its sigma is 1.0, not 2.0"):
        ea.load("run", into=model(sigma=2))
    state = torch.get_rng_state()
    ea.load("run")
    assert torch.get_rng_state().equal(state)


def test_inputs_come_in_order_in_chunks_whose_size_counts_their_pictures(monkeypatch):
    monkeypatch.setattr("pyro_eavae.batching.VALUES_AT_ONCE", 5000)
    run = train()
    pictures = [np.full((40, 50), level, "u1") for level in range(7)]
    chunks = list(prepared_chunks(run, pictures, intensity_range=(0, 10)))
    assert [len(chunk) for chunk in chunks] == [3, 3, 1]
    assert [item.x.mean().item() for chunk in chunks for item in chunk] == pytest.approx(np.arange(7) / 10)
    assert size_of(chunks[0][0]) == (40, 50)


def test_each_patch_has_its_pictures_covariates_and_a_vector_has_one_row():
    data = replace(DATA, covariates={split: torch.arange(len(getattr(DATA, split))) % 3 for split in SPLITS})
    items = [Prepared("", x, covariates=torch.tensor([c])) for x, c in zip(DATA.test[:5].split([2, 3]), (2, 1))]
    batch = observations_of(model(data), items)
    assert batch.values.equal(DATA.test[:5]) and batch.covariates.tolist() == [2, 2, 1, 1, 1]
    assert [size_of(Prepared("", torch.zeros(shape))) for shape in ((1, 7), (1, 3, 4, 5))] == [(1, 7), (4, 5)]
