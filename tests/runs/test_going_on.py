"""What a model that is trained further, or a run that is resumed, takes from before and what it refuses."""

import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pyro.infer import RenyiELBO, Trace_ELBO

import pyro_eavae as ea
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.infer.guide_check import GuideCheck

SPLITS = ("train", "val", "test")
X = torch.rand(200, 1, 3, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def unchecked_guide(monkeypatch):
    monkeypatch.setattr("pyro_eavae.api.fit.check_guide", lambda *_: GuideCheck(passed=False))


def rows(train, val, test, **options):
    return ea.Data(*(X[list(each)] for each in (train, val, test)), **options)


FIRST = rows(range(30), range(30, 42), range(42, 55))


def model(data=FIRST, **options):
    return ea.build(
        "vae-normal", data, network="dense", encoder="mean-field", hidden=(4,), latents=2, sigma=1, **options
    )


def train(vae, data=FIRST, **options):
    usual = {"steps": 1, "detector": False, "device": "cpu", "warm_start": False, "tuned": False, "fading": 0}
    return ea.fit(vae, data, **usual | options)


def members(data):
    return [torch.cdist(getattr(data, split).flatten(1), X.flatten(1)).argmin(1).tolist() for split in SPLITS]


def test_nothing_that_a_parent_or_a_grandparent_saw_is_held_out():
    train(model(), out="first")
    new = [*range(60, 90)], [*range(90, 105)], [*range(105, 120)]
    second = rows(new[0], [0, 30, 42, *new[1]], [1, 31, 43, *new[2]])
    with pytest.warns(ea.EavaeWarning, match="3 held-out observations are copies"):
        child = train(ea.load("first").vae, second, out="second")
    assert members(child.load_data()) == [new[0], [30, 42, *new[1]], [43, *new[2]]]
    assert members(second)[1][0] == 0
    with pytest.warns(ea.EavaeWarning, match="3 held-out observations are copies"):
        assert members(ea.load("second", data=second).load_data()) == members(child.load_data())

    third = rows(range(120, 150), [2, 60, *range(150, 165)], [32, 90, 44, *range(165, 180)])
    with pytest.warns(ea.EavaeWarning, match="4 held-out observations are copies"):
        grandchild = train(ea.load("second").vae, third)
    assert members(grandchild.load_data())[1:] == [[*range(150, 165)], [44, *range(165, 180)]]
    assert grandchild.settings.data.sizes == (30, 15, 16)


def interrupt(_):
    raise KeyboardInterrupt


def test_a_model_whose_run_was_cut_off_remembers_its_data_and_not_its_plan():
    with pytest.raises(KeyboardInterrupt):
        train(vae := model(), batch_size=7, callback=interrupt)
    with pytest.warns(ea.EavaeWarning, match="1 held-out observations are copies"):
        run = train(vae, rows(range(60, 90), [0, *range(90, 105)], range(105, 120)))
    assert run.settings.plan.batch_size == 30


def test_the_size_of_the_training_set_is_the_latest_runs_also_after_loading():
    run = train(vae := model(), rows(range(21), range(30, 42), range(42, 55)), out="run")
    models = vae, run.vae, ea.load("run").vae, ea.load("run", into=model()).vae
    assert [each.training_size for each in models] == [21] * 4
    assert not any(each.training or each.parts.are_as_built for each in models)


def test_a_child_keeps_both_final_betas_never_starts_warm_and_may_count_in_epochs():
    parent = train(model(), beta_z="7:3", beta_s="5:2", warm_start=True, batch_size=16)
    plan = ea.fit(parent.vae, FIRST, epochs=1, detector=False).settings.plan
    assert (plan.beta_z, plan.beta_s) == (ea.Anneal(start=3, end=3), ea.Anneal(start=2, end=2))
    assert (plan.steps, plan.warm_start) == (2, False)


def test_a_child_takes_its_parents_black_and_white_unless_it_has_its_own():
    def scaled(**options):
        return ea.Data(*(4 * getattr(FIRST, split) - 2 for split in SPLITS), **options)

    parent = train(model(data := scaled(pixel_range=(-2, 2))), data)
    assert train(parent.vae, scaled()).preparation.levels == (-2, 2)
    assert train(parent.vae, scaled(preparation=Preparation("unscaled", levels=(-3, 3)))).preparation.levels == (-3, 3)


def test_a_patch_model_takes_only_patches_that_are_whitened_as_its_own_were():
    def patches(**changes):
        return replace(FIRST, preparation=replace(own, **changes))

    own = Preparation("patches", gain=3.0, whitening=100 * torch.eye(9))
    parent = train(model(patches()), patches())
    assert train(parent.vae, patches(whitening=None, gain=1.0)).preparation.whitening.equal(own.whitening)
    train(parent.vae, patches(whitening=1.0001 * own.whitening))
    for other in (patches(whitening=1.01 * own.whitening), patches(gain=2.0), patches(log=True)):
        with pytest.raises(ea.EavaeError, match="whitened otherwise"):
            train(parent.vae, other)
    with pytest.raises(ea.EavaeError, match="raw images"):
        train(parent.vae, FIRST)


def test_resuming_refuses_another_loss_and_keeps_the_runs_name():
    train(model(), loss=RenyiELBO(alpha=0.5, num_particles=2), variant="mine", out="run")
    for other in (None, Trace_ELBO(num_particles=2), RenyiELBO(alpha=0.5, num_particles=3), RenyiELBO(alpha=0.2)):
        with pytest.raises(ea.EavaeError, match="other settings: loss is"):
            train(model(), loss=other, out="run", resume=True)
    with pytest.raises(ea.EavaeError, match="other settings: seed is 0, not 1"):
        train(model(), loss=RenyiELBO(alpha=0.5, num_particles=2), out="run", resume=True, seed=1)


def test_a_stopped_run_opens_with_its_best_weights_and_resumes_from_its_last_under_its_name(monkeypatch):
    losses, weights = iter([1.0, 2.0, 0.5]), []

    def validate(vae, *_):
        weights.append(vae.decoder.weight.detach().clone())
        return {"val_loss": next(losses), "reconstruction": 0, "kl_z": 0, "kl_s": 0}

    monkeypatch.setattr("pyro_eavae.training.loop._validate", validate)
    monkeypatch.setattr("pyro_eavae.training.plan.Plan.rate", lambda _, step: 0.1 * (step < 3))
    options = {"steps": 3, "check_every": 1, "out": "run", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        train(model(), variant="mine", callback=lambda row: row["step"] == 2 and interrupt(row), **options)
    with pytest.warns(ea.EavaeWarning, match="stopped at step 2 of 3"):
        stopped = ea.load("run")
    assert stopped.vae.decoder.weight.equal(weights[0]) and not weights[0].equal(weights[1])
    with pytest.raises(ea.EavaeError, match="unfinished"):
        stopped.save("elsewhere")
    resumed = train(model(), **options)
    assert resumed.vae.decoder.weight.equal(weights[1])
    assert resumed.name == "mine" and not Path("run/checkpoint.safetensors").exists()


def test_a_run_that_stopped_before_any_validation_is_not_loaded_and_may_be_started_over(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pyro_eavae.training.loop._validate", lambda *_: interrupt(_))
        train(model(), out="run")
    with pytest.raises(ea.EavaeError, match="before its first validation"):
        ea.load("run")
    assert train(model(), out="run", seed=1).settings.plan.seed == 1


def test_a_model_that_reads_labels_is_not_resumed_on_others():
    class Labelled(ea.EAVAE):
        def model(self, x, *betas, labels=None, **known):
            return super().model(x, *betas, **known)

        def guide(self, x, *betas, labels=None, **known):
            return super().guide(x, *betas, **known)

    data = replace(FIRST, labels={split: torch.arange(len(getattr(FIRST, split))) % 3 for split in SPLITS})
    vae = model(data, model_class=Labelled)
    train(copy.deepcopy(vae), data, out="run")
    with pytest.raises(ea.EavaeError, match="other labels"):
        train(vae, replace(data, labels=data.labels | {"train": data.labels["train"].flip(0)}), out="run", resume=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"resume": True}, "needs the run's folder"),
        ({"resume": True, "overwrite": True, "out": "run"}, "not both"),
        ({"callback": 3}, "callback must be a function"),
    ],
)
def test_a_call_that_makes_no_sense_is_refused(options, words):
    with pytest.raises(ea.EavaeError, match=words):
        train(model(), **options)
