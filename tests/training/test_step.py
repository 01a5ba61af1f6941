"""From gradients to weights: Adam, clipping, and which way a gradient is taken."""

import own_code
import pytest
import torch
from helpers import random_data
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO

import pyro_eavae as ea
from pyro_eavae.training.objective import Objective
from pyro_eavae.training.planning import make_plan
from pyro_eavae.training.step import PRIOR_RATE_MULTIPLIER, TrainingStep
from pyro_eavae.training.traced import TracedGradients, differences

DATA = random_data((1, 2, 3))
BATCH, OTHER = DATA.observations("train", slice(5)), DATA.observations("train", slice(5, 10))
COEFFICIENTS = torch.tensor([0.6, 1.7, 0.2, 0.8])


@pytest.fixture(autouse=True)
def in_fp32(monkeypatch):
    monkeypatch.setattr("pyro_eavae.training.step.has_bf16", lambda _: False)


def model(**options):
    usual = {"network": "dense", "encoder": "mean-field", "hidden": (4,), "latents": 3, "sigma": 0.3}
    return ea.build("lognormal-normal", DATA, **usual | options)


def prepared(vae, loss=None, **options):
    step = TrainingStep(vae, make_plan(vae, DATA, **{"steps": 3, "fading": 0} | options), BATCH, loss)
    step.prepare(BATCH)
    return step


def take(step, gradients, rate=0.01):
    step.gradients = lambda *_: [torch.zeros(()), *gradients]
    step(BATCH, COEFFICIENTS, rate)


def first_gradients(step):
    """After one step, Adam's first moment is a tenth of each."""
    return [10 * step.state[f"{name}/exp_avg"] for name in step.weights]


def test_the_update_is_adams_with_a_faster_rate_and_no_decay_for_a_prior():
    vae = model(learn_prior="s")
    step, of_the_prior = prepared(vae, weight_decay=0.3), set(vae.scale.parameters())
    assert of_the_prior
    expected = {weight: (weight.detach().clone(), 0, 0) for weight in vae.parameters()}
    for number, (rate, size) in enumerate([(0.02, 1), (0.05, 0.1), (0.01, 3)], 1):
        gradients = [size * torch.randn_like(weight) for weight in expected]
        take(step, gradients, rate)
        for (weight, (value, mean, square)), gradient in zip(expected.items(), gradients):
            gain, decay = (PRIOR_RATE_MULTIPLIER, 0) if weight in of_the_prior else (1, 0.3)
            gradient = gradient + decay * value
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            direction = mean / (1 - 0.9**number) / ((square / (1 - 0.999**number)).sqrt() + 1e-8)
            expected[weight] = value - gain * rate * direction, mean, square
    torch.testing.assert_close(list(vae.parameters()), [value for value, _, _ in expected.values()])


@pytest.mark.parametrize(("length", "limit", "after"), [(0.4, 3, 0.4), (2.9, 3, 2.9), (7, 3, 3), (700, None, 700)])
def test_clipping_shortens_only_a_long_gradient_and_keeps_its_direction(length, limit, after):
    vae = model(learn_prior="s")
    sizes = [weight.numel() for weight in vae.parameters()]
    direction = torch.nn.functional.normalize(torch.randn(sum(sizes)), dim=0)
    parts = [part.view_as(weight) for part, weight in zip(direction.split(sizes), vae.parameters())]
    step = prepared(vae, clip_norm=limit)
    take(step, [length * part for part in parts])
    torch.testing.assert_close(first_gradients(step), [after * part for part in parts], rtol=1e-4, atol=1e-6)


def test_a_silent_units_filter_and_a_frozen_weight_stay_as_they_are():
    vae = model(encoder="conditional", latents=4)
    vae.decoder.weight.data[:, 1] *= 1e-4
    vae.decoder.bias.requires_grad_(False)
    filters, bias = vae.decoder.weight.detach().clone(), vae.decoder.bias.clone()
    prepared(vae, weight_decay=0)(BATCH, COEFFICIENTS, 0.01)
    assert (vae.decoder.weight != filters).any(0).tolist() == [True, False, True]
    assert vae.decoder.bias.equal(bias)


def test_only_vanishing_numbers_are_dropped_whatever_their_sign():
    step, values = prepared(vae := model()), torch.tensor([1e-35, -1e-35, 1e-12, -1e-12, 2, -2])
    held = vae.decoder.bias.data, step.state["decoder.bias/exp_avg"]
    for each in held:
        each.copy_(values)
    step.drop_vanishing()
    assert all(each.equal(values * torch.tensor([0, 0, 1, 1, 1, 1])) for each in held)


@pytest.mark.parametrize(
    ("tuned", "elbo"), [(True, None), (False, None), (True, Trace_ELBO(num_particles=2))], ids=["ours", "stock", "own"]
)
def test_a_step_follows_the_elbo_that_was_asked_for(tuned, elbo):
    step = prepared(vae := model(), elbo, tuned=tuned)
    torch.manual_seed(1)
    expected = 0.2 * (elbo or TraceMeanField_ELBO()).differentiable_loss(vae.model, vae.guide, OTHER.values, 0.6, 1.7)
    gradients = torch.autograd.grad(expected, list(vae.parameters()))
    for weight in vae.parameters():
        weight.grad = torch.ones_like(weight)  # as a user's own steps may leave them
    torch.manual_seed(1)
    assert float(step(OTHER, COEFFICIENTS, 0.01)) == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(first_gradients(step), list(gradients), rtol=1e-4, atol=1e-4)


def test_an_untuned_step_is_stock_pyros(monkeypatch):
    calls, stock = [], TraceMeanField_ELBO.loss_and_grads
    monkeypatch.setattr(TraceMeanField_ELBO, "loss_and_grads", lambda *a: calls.append(1) or stock(*a))
    for tuned in (True, False):
        prepared(model(), tuned=tuned)(BATCH, COEFFICIENTS, 0.01)
        assert len(calls) == (not tuned)


def test_the_plans_fading_reaches_the_step_in_either_precision(monkeypatch):
    def gradient(fading, has_bf16):
        monkeypatch.setattr("pyro_eavae.training.step.has_bf16", lambda _: has_bf16)
        step = prepared(model(sigma=1), fading=fading)
        torch.manual_seed(1)
        step(BATCH, COEFFICIENTS, 0.01)
        return step.state["encoder.z_head.bias/exp_avg"]

    plain, exact, rounded = gradient(0, False), gradient(1, False), gradient(1, True)
    assert 0 < (rounded - exact).norm() < 0.2 * (plain - exact).norm()


def test_a_users_networks_are_never_rounded(monkeypatch):
    monkeypatch.setattr("pyro_eavae.training.step.has_bf16", lambda _: True)
    decoder, seen = torch.nn.Sequential(torch.nn.Linear(2, 6), torch.nn.Unflatten(1, DATA.shape)), set()
    decoder.register_forward_hook(lambda *_: seen.add(torch.is_autocast_enabled("cpu")))
    prepared(model(decoder=decoder), tuned=True)(BATCH, COEFFICIENTS, 0.01)
    assert seen == {False}


def test_a_users_graph_is_checked_again_before_each_round():
    class Dimmed(ea.EAVAE):
        gain = 1.0

        def x_given(self, z, s):
            return super().x_given(self.gain * z, s)

    step = prepared(vae := model(model_class=Dimmed))
    vae.gain = 0.9
    with pytest.warns(ea.EavaeWarning, match="disagree"):
        step.prepare(OTHER)


def test_a_graph_that_has_kept_its_example_is_found_out_at_once():
    class Remembers(ea.EAVAE):
        def guide(self, x, *args, **kwargs):
            return super().guide(BATCH.values if x is BATCH.values and self.training else 0.5 * x, *args, **kwargs)

    with pytest.warns(ea.EavaeWarning, match="cannot be traced"):
        assert TracedGradients(Objective(model(model_class=Remembers).train(), BATCH), BATCH).replay is None


def test_two_ways_to_step_are_compared_in_the_loss_each_gradient_and_each_buffer():
    module = torch.nn.Module()
    module.count = torch.nn.Buffer(torch.tensor([10.0, 10.0]))

    def way(loss, gradient, change):
        def gradients(*_):
            module.count += torch.tensor(change)
            return [torch.tensor(loss), torch.tensor(gradient), torch.randn(1)]

        return gradients

    state = torch.get_rng_state()
    errors, lengths = differences(module, way(1.0, [6.0, 8.0], [0.0, 0.0]), way(3.0, [3.0, 4.0], [5.0, 12.0]), BATCH)
    assert (errors.tolist(), lengths[[0, 1, 3]].tolist()) == ([2, 5, 0, 13], [3, 5, 13])
    assert module.count.tolist() == [10, 10] and torch.get_rng_state().equal(state)


def test_faded_copies_and_trial_steps_stay_out_of_a_batch_norm():
    data = own_code.images()
    vae, batch = own_code.build(data, encoder=own_code.features()).train(), data.observations("train", slice(8))
    step = TrainingStep(vae, make_plan(vae, data, steps=3, fading=0.5), batch)
    step.prepare(batch)
    step(batch, COEFFICIENTS, 0.01)
    assert [int(count) for name, count in vae.named_buffers() if name.endswith("num_batches_tracked")] == [1]
