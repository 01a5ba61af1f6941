"""A user's program is traced where that gives stock Pyro's gradients, and left to stock Pyro where it might not."""

import copy
import random
import threading

import numpy as np
import own_code
import pytest
import torch
from own_code import OPTIONS, build
from pyro.infer import TraceMeanField_ELBO
from torch import nn

import pyro_eavae as ea
from pyro_eavae.models.validate import keeps_state_in_python
from pyro_eavae.training.objective import Objective
from pyro_eavae.training.planning import make_plan
from pyro_eavae.training.traced import TracedGradients

pytestmark = pytest.mark.filterwarnings("ignore:.*no closed form")
DATA = own_code.images()
EXAMPLE, OTHER = DATA.observations("train", slice(16)), DATA.observations("train", slice(16, 32))


def traced_step(vae):
    return TracedGradients(Objective(vae, EXAMPLE), EXAMPLE)


@pytest.mark.parametrize("kind", OPTIONS)
def test_the_graph_equals_stock_pyro(kind):
    vae = build(DATA, **OPTIONS[kind]())
    traced, stock = traced_step(vae), copy.deepcopy(vae)
    assert traced.replay
    torch.manual_seed(1)
    loss, *gradients = traced(OTHER, torch.tensor([0.6, 2, 1, 1]))
    torch.manual_seed(1)
    expected_loss = TraceMeanField_ELBO().loss_and_grads(stock.model, stock.guide, OTHER.values, 0.6, 2.0)
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    for weight, gradient in zip(stock.parameters(), gradients, strict=True):
        expected = torch.zeros_like(weight) if weight.grad is None else weight.grad
        torch.testing.assert_close(gradient, expected, rtol=1e-3, atol=1e-2)
    torch.testing.assert_close(list(vae.buffers()), list(stock.buffers()))


class Branches(ea.EAVAE):
    def x_given(self, z, s):
        return super().x_given(z if z.max() < 99 else -z, s)


class Exports(ea.EAVAE):
    def x_given(self, z, s):
        return super().x_given(z * (z.detach().numpy().max() < 99), s)


class Selects(ea.EAVAE):
    def x_given(self, z, s):
        return super().x_given(z + z[z < 99].mean(), s)


class Gambles(ea.EAVAE):
    def x_given(self, z, s):
        return super().x_given(z * (random.random() < 2), s)


class GamblesWithNumpy(ea.EAVAE):
    def x_given(self, z, s):
        return super().x_given(z * (np.random.random() < 2), s)


class Averages(ea.EAVAE):
    def __init__(self, *args):
        super().__init__(*args)
        self.level = nn.Buffer(torch.zeros(()))

    def x_given(self, z, s):
        if self.training:
            self.level = 0.9 * self.level + z.detach().mean()
        return super().x_given(z, s)


@pytest.mark.parametrize("model_class", [Branches, Exports, Selects, Gambles, GamblesWithNumpy, Averages])
def test_what_a_graph_would_miss_takes_the_stock_path(model_class):
    """None of these shows in a comparison on two ordinary batches."""
    with pytest.warns(ea.EavaeWarning, match="cannot be traced"):
        assert traced_step(build(DATA, model_class=model_class)).replay is None


@pytest.mark.parametrize("draw", [random.random, np.random.random])
def test_another_threads_draws_are_not_taken_for_the_programs(draw):
    """A Dask worker's own threads draw about twice a second. Here one draws during each of the first three passes."""
    waiting = []

    class Interrupted(ea.EAVAE):
        def x_given(self, z, s):
            if waiting:
                (thread := waiting.pop()).start()
                thread.join()
            return super().x_given(z, s)

    vae = build(DATA, model_class=Interrupted)
    waiting += [threading.Thread(target=draw) for _ in range(3)]
    assert not keeps_state_in_python(vae, EXAMPLE)
    assert not waiting


def test_a_graph_that_goes_stale_is_found_out():
    class Dimmed(ea.EAVAE):
        gain = 1.0

        def x_given(self, z, s):
            return super().x_given(self.gain * z, s)

    vae = build(DATA, model_class=Dimmed)
    traced = traced_step(vae)
    traced.verify(OTHER)
    assert traced.replay
    vae.gain = 0.5
    with pytest.warns(ea.EavaeWarning, match="its graph and stock Pyro disagree"):
        traced.verify(OTHER)
    assert traced.replay is None


class ModelIgnoresBeta(ea.EAVAE):
    def model(self, x, *betas, **known):
        super().model(x, **known)


class GuideIgnoresBeta(ea.EAVAE):
    def guide(self, x, *betas, **known):
        super().guide(x, **known)


@pytest.mark.parametrize(("model_class", "side"), [(ModelIgnoresBeta, "model"), (GuideIgnoresBeta, "guide")])
def test_a_beta_that_one_side_ignores_is_refused_unless_it_is_the_presets(tiny, model_class, side):
    vae = ea.build("gamma-laplace", tiny, model_class=model_class)
    with pytest.raises(ea.EavaeError, match=f"The {side} does not scale z by beta_z"):
        ea.fit(vae, tiny, steps=1, beta_z="4:1")
    assert make_plan(ea.build("gamma-laplace", tiny), tiny).beta_s.start == 2
    assert make_plan(vae, tiny).beta_s == ea.Anneal()
