"""What each step is given, what a validation measures, and when training ends."""

import copy
import math
from dataclasses import replace

import numpy as np
import own_code
import pytest
import scipy.stats
import torch
from helpers import random_data
from pyro.infer import Trace_ELBO
from torch.distributions import Normal, kl_divergence

import pyro_eavae as ea
from pyro_eavae.training import loop
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.planning import make_plan
from pyro_eavae.training.step import TrainingStep

DATA = random_data((1, 2, 3), count=23)


def model(data=DATA, name="lognormal-normal", **options):
    usual = {"network": "dense", "encoder": "mean-field", "hidden": (4,), "latents": 3, "sigma": 0.3}
    return ea.build(name, data, **usual | options)


def train(vae, data=DATA, loss=None, callback=None, save=id, **options):
    plan = make_plan(vae, data, **{"steps": 1, "warm_start": False, "fading": 0, "tuned": False} | options)
    return loop.train(vae, data, plan, loop.first_checkpoint(vae, data, plan), save, loss, callback)


@pytest.fixture
def steps(monkeypatch):
    """What each step was given. It trains nothing, and its loss is the square of its number."""
    taken = []

    def step(self, batch, coefficients, rate):
        taken.append(
            {"x": batch.values, "coefficients": coefficients.tolist(), "rate": rate, "noise": torch.rand(()).item()}
            | {"is_training": self.vae.training}
        )
        return torch.tensor(len(taken) ** 2.0)

    monkeypatch.setattr(TrainingStep, "__call__", step)
    return taken


@pytest.fixture
def losses(monkeypatch, steps):
    """The validation losses to come. Each validation leaves its number in the decoder's bias."""
    coming, numbers = [], iter(range(1, 100))

    def validate(vae, *_):
        vae.decoder.bias.data.fill_(next(numbers))
        return {"val_loss": coming.pop(0), "reconstruction": 0, "kl_z": 0, "kl_s": 0}

    monkeypatch.setattr(loop, "_validate", validate)
    return coming


def test_a_round_takes_the_same_rows_wherever_it_starts_and_ends():
    def rows(first, last, seed=0):
        plan = Plan(steps=15, batch_size=5, learning_rate=1, check_every=1, seed=seed)
        return loop.TrainingSet(DATA, plan, torch.device("cpu")).rows_of(range(first, last + 1))

    whole = rows(1, 15)
    for first in range(1, 16):
        assert all(rows(first, last).equal(whole[first - 1 : last]) for last in range(first, 16))
    for epoch in whole.view(3, 25):
        assert sorted(epoch[:23].tolist()) == list(range(23)) and epoch[23:].equal(epoch[:2])
    assert not rows(1, 15, seed=1).equal(whole)


def test_each_step_gets_its_own_rows_betas_and_rate_whatever_the_rounds(steps):
    options = {"steps": 10, "batch_size": 5, "check_every": 3, "beta_z": "0.5:3:0.2:0.5", "beta_s": "9:1:0:0.4"}
    plan, history = make_plan(model(), DATA, **options), train(model(), **options).history
    beta_z, beta_s, per_observation, of_faded = np.transpose([step["coefficients"] for step in steps])
    assert beta_z == pytest.approx([0.5, 0.5, 1, 1.5, 2, 2.5, 3, 3, 3, 3])
    assert beta_s == pytest.approx([7, 5, 3, 1, 1, 1, 1, 1, 1, 1])
    assert per_observation == pytest.approx([1 / 5] * 10)
    assert of_faded.tolist() == [0] + [1] * 9
    assert [step["rate"] for step in steps] == [plan.rate(number) for number in range(1, 11)]
    rows = loop.TrainingSet(DATA, plan, torch.device("cpu")).rows_of(range(1, 11))
    assert torch.stack([step["x"] for step in steps]).equal(DATA.train[rows])

    assert [row["step"] for row in history] == [3, 6, 9, 10]
    assert [row["train_loss"] for row in history] == pytest.approx([14 / 3, 77 / 3, 194 / 3, 100])
    assert [row["beta_z"] for row in history] == pytest.approx([1, 2.5, 3, 3])
    assert [row["beta_s"] for row in history] == pytest.approx([3, 1, 1, 1])


def test_no_two_rounds_seeds_or_processes_share_their_noise(steps, losses, monkeypatch):
    losses += [1] * 9
    for seed, rank in ((0, 0), (1, 0), (0, 1)):
        monkeypatch.setattr("pyro_eavae.training.distributed.rank", lambda rank=rank: rank)
        train(model(), steps=6, check_every=2, seed=seed)
    assert len({step["noise"] for step in steps}) == 18


def test_a_model_is_in_training_mode_for_every_step_and_not_afterwards(steps):
    train(vae := model().eval(), steps=2, check_every=1)
    assert [step["is_training"] for step in steps] == [True, True]
    assert not vae.training and not vae.parts.are_as_built


def test_the_seconds_add_up_over_a_resumed_run(steps):
    plan = make_plan(vae := model(), DATA, steps=3, check_every=1, warm_start=False, tuned=False)
    state = replace(loop.first_checkpoint(vae, DATA, plan), history=[{"step": 1, "val_loss": 0, "seconds": 1e6}])
    seconds = [row["seconds"] for row in loop.train(vae, DATA, plan, state, id).history]
    assert 1e6 == seconds[0] < seconds[1] < seconds[2] < 1.1e6


@pytest.mark.parametrize(
    ("found", "options", "count", "best"),
    [
        ([5, 3, 9, 4, 6, 7], {"patience": 9}, 6, 2),
        ([5, 6, 4, 7, 8, 1], {"patience": 2}, 5, 3),
        ([5, 5, 5, 1, 1, 1], {"patience": 2}, 3, 1),
        ([1, 2, 3, 4, 5, 6], {"patience": 2, "beta_z": "3:2:0.3:0.3"}, 5, 1),
        ([1, 2, 3, 4, 5, 6], {"patience": 1, "beta_z": 2, "beta_s": "5:3:0.3:0.3"}, 4, 1),
    ],
)
def test_patience_counts_settled_validations_since_the_best_whose_weights_are_kept(losses, found, options, count, best):
    losses += found
    saved = []
    state = train(vae := model(), steps=6, check_every=1, save=saved.append, **options)
    assert len(state.history) == len(saved) == count
    assert vae.decoder.bias[0] == state.best["decoder.bias"][0] == best
    assert (saved[-1].weights["decoder.bias"][0], saved[-1].best["decoder.bias"][0]) == (count, best)


@pytest.mark.parametrize("side", ["training", "validation"])
def test_after_either_loss_diverges_the_model_has_its_best_weights(losses, monkeypatch, side):
    losses += [3, 4, math.nan if side == "validation" else 1]
    found = iter([1, 1, math.inf if side == "training" else 1])
    monkeypatch.setattr(TrainingStep, "__call__", lambda *_: next(found))
    with pytest.raises(ea.EavaeError, match="between steps 3 and 3"):
        train(vae := model(), steps=4, check_every=1)
    assert vae.decoder.bias[0] == 1


@pytest.mark.parametrize(
    ("answer", "count"), [(np.True_, 1), (torch.tensor(True), 1), (False, 2), (np.False_, 2), (torch.tensor(1.0), 2)]
)
def test_any_kind_of_true_stops_and_a_callback_cannot_edit_the_record(losses, answer, count):
    losses += [2, 1]
    history = train(model(), steps=2, check_every=1, callback=lambda row: row.clear() or answer).history
    assert [row["val_loss"] for row in history] == [2, 1][:count]


@pytest.mark.usefixtures("steps")
@pytest.mark.parametrize(("most", "rows"), [(100, slice(None)), (4, [0, 4, 7, 11])])
def test_validation_is_the_mean_loss_of_evenly_spaced_validation_rows_in_any_chunks(monkeypatch, most, rows):
    monkeypatch.setattr("pyro_eavae.batching.VALUES_AT_ONCE", 3 * 6 if most == 4 else 5 * 6)
    vae, x = model(), DATA.val[rows]
    for weight in vae.decoder.parameters():
        weight.data.zero_()  # so the reconstruction is the background, whatever is drawn
    (row,) = train(vae, check_images=most, beta_z=3, beta_s=0.5).history
    encoding = vae.encode(x)
    z = vae.z_guide(encoding, None).base_dist
    expected = {
        "reconstruction": -scipy.stats.norm(0.5, 0.3).logpdf(x).sum() / len(x),
        "kl_z": kl_divergence(z, Normal(0.0, 1.0)).sum(1).mean().item(),
        "kl_s": kl_divergence(vae.s_guide(encoding), vae.scale_prior).mean().item(),
    }
    expected["val_loss"] = expected["reconstruction"] + 3 * expected["kl_z"] + 0.5 * expected["kl_s"]
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.usefixtures("steps")
def test_validations_share_their_noise_and_leave_a_batch_norm_alone():
    data = own_code.images()
    vae = own_code.build(data, "vae-normal", decoder=own_code.decoder(), latents=3, sigma=0.3)
    before = copy.deepcopy(vae.decoder.state_dict())
    seen = []
    history = train(vae, data, steps=2, check_every=1, save=lambda _: seen.append(vae.decoder.state_dict())).history
    assert history[0]["val_loss"] == history[1]["val_loss"]
    assert history[0]["kl_s"] == 0
    torch.testing.assert_close(seen[-1], before)


@pytest.mark.usefixtures("steps")
@pytest.mark.parametrize("betas", [(1, 1), (3, 2)])
def test_a_users_elbo_validates_at_the_final_betas_with_the_masks(betas):
    class Counting(Trace_ELBO):
        def loss(self, model, guide, x, beta_z, beta_s, mask):
            return float(mask.sum()) * (10 * beta_z + beta_s)

    data = ea.Data(DATA.train, DATA.val.where(DATA.val > 0.3, torch.nan), DATA.test)
    (row,) = train(model(data), data, Counting(), beta_z=f"7:{betas[0]}", beta_s=betas[1]).history
    assert row["val_loss"] == pytest.approx(float((DATA.val > 0.3).sum()) / 12 * (10 * betas[0] + betas[1]))


@pytest.mark.usefixtures("steps")
def test_validation_gives_each_row_its_label():
    seen = []

    class Labelled(ea.EAVAE):
        def model(self, x, *betas, labels=None):
            seen.append((x, labels))
            return super().model(x, *betas)

        def guide(self, x, *betas, labels=None):
            return super().guide(x, *betas)

    labels = {split: torch.arange(len(getattr(DATA, split))) + len(split) for split in ("train", "val", "test")}
    data = replace(DATA, labels=labels)
    train(model(data, model_class=Labelled), data)
    (given,) = [each for x, each in seen if x.equal(data.val)]
    assert given.equal(labels["val"])
