import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from helpers import random_data, same_weights
from sklearn.decomposition import FastICA

import pyro_eavae as ea
from pyro_eavae.infer.elbo import loss_terms
from pyro_eavae.observations import Observations
from pyro_eavae.runs.folder import RunFolder
from pyro_eavae.training import ica, loop
from pyro_eavae.training.ica import independent_components, spare_unit_masks
from pyro_eavae.training.planning import make_plan
from pyro_eavae.training.step import TrainingStep


def test_a_short_real_training_shows_the_central_result(trained, twin):
    report = ea.analyze([trained, twin], only=[1, 2, 3])
    scaled, plain = report["contrast"].results.values()
    assert 0.85 < scaled["blank"] < 1.15
    assert scaled["top_tenth"] < 0.2
    assert plain["blank"] < 0.5
    assert report["scale"].results["gamma-laplace"]["rank_correlation"] > 0.9
    assert report["filters"].results["gamma-laplace"]["localisation"] > 0.7
    losses = report["training"].table["per_dimension"]
    assert losses[twin.name] - losses[trained.name] > 0.1


def test_hundreds_of_spare_units_cost_nothing(tiny, monkeypatch):
    def loss(latents):
        vae = ea.build("gamma-laplace", tiny, latents=latents)
        return ea.fit(vae, tiny, steps=30, batch_size=64, detector=False).metrics["val_loss"].min()

    with_few = loss(40)
    assert loss(400) == pytest.approx(with_few, rel=0.05)
    monkeypatch.setattr("pyro_eavae.training.step.spare_unit_masks", lambda _: {})
    assert loss(400) > 1.1 * with_few


def test_spare_units_keep_their_prior_even_under_a_small_sigma(tiny):
    vae = ea.fit(ea.build("gamma-laplace", tiny, sigma=0.01, latents=60), tiny, steps=1, detector=False).vae
    beyond_the_pixels = vae.posterior(tiny.test, refine=False).z_mean[:, tiny.test[0].numel() :]
    assert beyond_the_pixels.abs().max() < 0.1


def test_a_short_filter_still_learns_if_its_prior_is_wide(tiny):
    prior = dist.Laplace(torch.zeros(8), torch.tensor([1000.0, 1, 1, 1, 1, 1, 1, 1]))
    vae = ea.build("vae-laplace", tiny, latents=8, latent_prior=prior)
    vae.decoder.weight.data[:, :2] /= 1000
    assert spare_unit_masks(vae)["decoder.weight"].tolist() == [1, 0, 1, 1, 1, 1, 1, 1]


def test_a_dead_units_weights_end_at_zero_and_not_subnormal():
    data = random_data()
    for images in (data.train, data.val):
        images[..., 0, 0] = 0  # so only the decay moves the weights from this pixel
    vae = ea.build("vae-normal", data, network="dense", encoder="mean-field", hidden=(4,), latents=2)
    weight = vae.encoder.layers[0][0].weight
    weight.data[:, 0] = 1e-30
    ea.fit(vae, data, steps=100, check_every=100, weight_decay=1e-5, warm_start=False, fading=0, device="cpu")
    assert (weight == 0).all(0).tolist() == [True] + 35 * [False]


def test_annealing_holds_then_ramps():
    schedule = ea.Anneal(start=10, end=1, hold=0.2, ramp=0.4)
    assert [schedule.at(share) for share in (0, 0.2, 0.4, 0.7, 1)] == pytest.approx([10, 10, 5.5, 1, 1])
    assert ea.Anneal.model_validate("10:1:0.2:0.4") == schedule


def test_a_schedule_means_the_same_as_an_object_and_as_text():
    schedule = ea.Anneal(start=10, end=1)
    assert schedule == ea.Anneal.model_validate("10:1")
    assert [schedule.at(share) for share in (0.05, 0.15, 0.5)] == pytest.approx([10, 5.5, 1])
    assert ea.Anneal.model_validate(4) == ea.Anneal(start=4, end=4)
    saved = ea.Anneal.model_validate({"start": 10, "end": 1, "hold": 0, "ramp": 0})  # such a run had β = 1 throughout
    assert saved.at(0.01) == 1


@pytest.mark.parametrize("steps", [1, 7, 1000])
def test_any_run_ends_at_its_final_betas(tiny, steps):
    plan = make_plan(ea.build("gamma-laplace", tiny), tiny, steps=steps, beta_z="0.01:2:0.5:0.5", beta_s="10:3")
    assert plan.betas(steps) == (2, 3)


@pytest.mark.parametrize("tuned", [True, False])
def test_a_resumed_run_equals_an_unbroken_one(tiny, monkeypatch, tuned):
    plan = {
        "steps": 50,
        "batch_size": 48,
        "check_every": 10,
        "beta_z": "0.1:1:0.3:0.5",
        "tuned": tuned,
        "detector": False,
        "device": "cpu",
    }
    unbroken = ea.fit(ea.build("gamma-laplace", tiny), tiny, **plan)
    real_step, calls = TrainingStep.__call__, iter(range(1000))

    def interrupted(*arguments):
        if next(calls) == 25:
            raise KeyboardInterrupt
        return real_step(*arguments)

    monkeypatch.setattr(TrainingStep, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ea.fit(ea.build("gamma-laplace", tiny), tiny, out="run", **plan)
    with pytest.warns(ea.EavaeWarning, match="stopped at step 20"):
        ea.load("run")
    resumed = ea.fit(ea.build("gamma-laplace", tiny), tiny, out="run", resume=True, **plan)
    assert next(calls) == 26 + 30
    assert same_weights(resumed.vae, unbroken.vae)
    pd.testing.assert_frame_equal(*(run.metrics.drop(columns="seconds") for run in (resumed, unbroken)))


def test_all_batches_are_full_and_each_epoch_has_every_row():
    data = ea.Data(*torch.randn(30, 4).split([10, 10, 10]))
    plan = make_plan(ea.build("vae-normal", data), data, batch_size=4)
    batches = loop.TrainingSet(data, plan, torch.device("cpu"))
    rows = batches.rows_of(range(1, 10))
    assert rows.shape == (9, 4)
    assert [len(epoch.unique()) for epoch in rows.split(3)] == [10, 10, 10]
    assert all(len(batch.unique()) == 4 for batch in rows)
    assert not rows[:3].equal(rows[3:6])
    assert batches.rows_of(range(3, 8)).equal(rows[2:7])


@pytest.mark.parametrize("tuned", [True, False])
def test_a_weights_layout_does_not_change_the_run(tuned):
    data, start = ea.Data(*torch.randn(300, 8).split(100)), torch.linalg.qr(torch.randn(8, 3)).Q
    assert not start.is_contiguous()

    def trained(weight):
        decoder = torch.nn.Linear(3, 8, bias=False)
        decoder.weight = torch.nn.Parameter(weight)
        vae = ea.build("vae-normal", data, decoder=decoder, latents=3, hidden=(4,))
        return ea.fit(vae, data, steps=5, tuned=tuned, detector=False, device="cpu").vae.decoder.weight

    expected = trained(start.contiguous())
    assert (expected - start).abs().max() > 1e-3
    for layout in (start.clone(), start.repeat(1, 2)[:, :3]):
        torch.testing.assert_close(trained(layout), expected)


@pytest.mark.parametrize(("noise", "rounds"), [(0.3, True), (0.001, False)])
def test_bf16_is_used_only_while_it_gives_the_gradient_of_fp32(monkeypatch, noise, rounds):
    x = torch.randn(600, 3) @ torch.randn(3, 12) + noise * torch.randn(600, 12)
    data = ea.Data(*x.split(200))

    def loss(has_bf16):
        monkeypatch.setattr("pyro_eavae.training.step.has_bf16", lambda _: has_bf16)
        vae = ea.build("vae-normal", data, latents=3, sigma=noise, learn_sigma=False)
        return ea.fit(vae, data, steps=20, learning_rate=1e-4, detector=False, device="cpu").metrics["train_loss"][0]

    exact, found = loss(False), loss(True)
    assert found == pytest.approx(exact, abs=0.1)
    assert (found != exact) == rounds


def test_models_that_threads_build_at_once_are_those_of_their_seeds(tiny):
    def build(seed):
        return ea.build("gamma-laplace", tiny, encoder="mean-field", seed=seed)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(build, range(12)))
    assert all(same_weights(vae, build(seed)) for seed, vae in enumerate(together))


def test_seeds_decide_the_run_and_leave_the_callers_stream(tiny):
    state = torch.get_rng_state()
    first, again, other = (
        ea.fit(ea.build("vae-laplace", tiny), tiny, steps=5, seed=s, device="cpu").vae for s in (1, 1, 2)
    )
    assert same_weights(first, again)
    assert not same_weights(first, other)
    assert state.equal(torch.get_rng_state())


def test_early_stopping_keeps_the_best_weights(tiny, monkeypatch):
    losses, seen = iter([5.0, 3.0, 4.0, 4.0, 1.0]), []

    def validate(vae, *_):
        seen.append(vae.decoder.weight.detach().clone())
        return {"val_loss": next(losses), "reconstruction": 0, "kl_z": 0, "kl_s": 0}

    monkeypatch.setattr(loop, "_validate", validate)
    run = ea.fit(
        ea.build("vae-laplace", tiny), tiny, steps=100, check_every=5, patience=2, beta_s=1, out="run", device="cpu"
    )
    assert run.metrics["step"].tolist() == [5, 10, 15, 20]
    assert ea.load("run").vae.decoder.weight.equal(seen[1])


def test_validation_uses_the_final_betas(tiny):
    metrics = ea.fit(
        ea.build("gamma-laplace", tiny), tiny, steps=40, beta_z="0.1:3:0.9:0.1", beta_s="9:2:0.9:0.1"
    ).metrics
    assert (metrics["beta_z"][0], metrics["beta_s"][0]) == (0.1, 9)
    assert metrics["val_loss"].tolist() == pytest.approx(metrics.eval("reconstruction + 3 * kl_z + 2 * kl_s").tolist())


@pytest.mark.parametrize("tuned", [True, False])
def test_a_non_finite_loss_is_explained_and_the_checkpoint_survives(tiny, monkeypatch, tuned):
    monkeypatch.setattr("pyro_eavae.training.plan.Plan.rate", lambda _, step: 1e-3 if step < 15 else math.inf)
    with pytest.raises(ea.EavaeError, match="stopped being finite between steps 11 and 20"):
        ea.fit(ea.build("gamma-laplace", tiny), tiny, steps=40, check_every=10, out="run", tuned=tuned)
    state = RunFolder("run").read_checkpoint()
    assert state.step == 10
    assert all(value.isfinite().all() for value in state.weights.values())


def test_a_collapsed_model_gets_advice(tiny):
    run = ea.fit(ea.build("gamma-laplace", tiny, sigma=300), tiny, steps=3)
    with pytest.warns(ea.EavaeWarning, match="collapsed.*--sigma"):
        assert "needs an informative unit" in ea.analyze(run, "out", only=[1, 2, 3]).skipped[0]


def test_sigma_is_learned():
    data = ea.Data(*(0.5 + 0.03 * torch.randn(500, 1, 8, 8)).split([400, 50, 50]))
    vae = ea.build("vae-normal", data, network="dense", latents=1, likelihood="normal")
    ea.fit(vae, data, steps=500, learning_rate=0.02, detector=False)
    assert vae.likelihood.sigma.item() == pytest.approx(0.03, rel=0.1)


def test_ica_finds_planted_sources_as_scikit_learn_does():
    planted = torch.linalg.qr(torch.randn(6, 6))[0]
    white = torch.distributions.Laplace(0, 0.5**0.5).sample((20_000, 6)) @ planted.T
    found = independent_components(list(white.split(5000)), torch.eye(6), 40)
    theirs = torch.tensor(FastICA(whiten=False, random_state=0).fit(white.numpy()).components_).float().T
    for reference in (planted, theirs):
        assert (found.T @ reference).abs().amax(1).min() > 0.99


@pytest.mark.parametrize("encoder", ["conditional", "mean-field"])
def test_the_warm_start_explains_the_images_at_once(tiny, encoder):
    vae, x = ea.build("vae-laplace", tiny, encoder=encoder), tiny.train
    cold = loss_terms(vae, x)["x"].mean()
    loop.first_checkpoint(vae, tiny, make_plan(vae, tiny))
    q = vae.posterior(x, refine=False)
    assert (vae.decode(q.z_mean, q.s_mean) - x).square().mean() < 0.1 * x.square().mean()
    assert loss_terms(vae, x)["x"].mean() < cold


def test_like_runs_share_their_ica_and_are_no_different_for_it(tiny, monkeypatch):
    def filters(model="gamma-laplace", data=tiny, seed=0):
        vae = ea.build(model, data)
        return loop.first_checkpoint(vae, data, make_plan(vae, data, seed=seed)).weights["decoder.weight"]

    calls = []
    monkeypatch.setattr(ica, "_rotations", {})
    monkeypatch.setattr(ica, "independent_components", lambda *a: calls.append(1) or independent_components(*a))
    first, _twin, again = filters(), filters("vae-laplace"), filters()
    assert (len(calls), first.equal(again)) == (1, True)
    filters(seed=1)
    filters(data=dataclasses.replace(tiny, train=tiny.train[1:]))
    assert len(calls) == 3


def test_pixels_outside_the_likelihood_are_refused(tiny):
    with pytest.raises(ea.EavaeError, match="Bernoulli likelihood needs values from 0 to 1"):
        ea.fit(ea.build("vae-normal", tiny, likelihood="bernoulli"), tiny, steps=1)
    data = random_data()
    data.train[30, 0, 0, 0] = torch.inf
    with pytest.raises(ea.EavaeError, match="infinite"):
        ea.fit(ea.build("vae-normal", data), data, steps=1)


def test_fitting_again_goes_on_from_the_weights(trained, photos):
    vae = ea.load(trained.path).vae
    ea.fit(vae, photos, steps=1, learning_rate=1e-9, device="cpu")
    torch.testing.assert_close(vae.decoder.weight, trained.vae.decoder.weight)


def test_clipping_limits_the_gradient_that_adam_sees(tiny):
    vae, x = ea.build("gamma-laplace", tiny), Observations(100 * tiny.train[:8])
    step = TrainingStep(vae, make_plan(vae, tiny, clip_norm=0.5, steps=1), x)
    step.prepare(x)
    step(x, torch.ones(3), 1e-3)
    first_moment = torch.cat([value.flatten() for name, value in step.state.items() if name.endswith("/exp_avg")])
    assert first_moment.norm().item() == pytest.approx(0.1 * 0.5, rel=1e-3)


def test_weight_decay_shrinks_the_networks_and_not_a_learned_prior(tiny):
    def after_one_step(weight_decay):
        vae = ea.build("gamma-laplace", tiny, latents=3, learn_prior="s")
        return ea.fit(vae, tiny, steps=1, weight_decay=weight_decay, warm_start=False, detector=False).vae

    free, decayed = after_one_step(0), after_one_step(1)
    assert decayed.encoder.layers[0][0].weight.norm() < free.encoder.layers[0][0].weight.norm()
    assert decayed.scale_prior.concentration == free.scale_prior.concentration
