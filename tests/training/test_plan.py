"""From a preset and a user's options to a plan, and what is refused before training."""

from dataclasses import replace

import numpy as np
import own_code
import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import random_data
from pyro.infer import JitTrace_ELBO, Trace_ELBO

import pyro_eavae as ea
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.planning import check_data, choose_loss, make_plan

DATA = random_data((1, 2, 3), count=23)


def model(data=DATA, **options):
    return ea.build("lognormal-normal", data, **{"network": "dense", "latents": 3, "sigma": 0.3} | options)


def plan_of(steps, **options):
    return Plan(steps=steps, batch_size=1, learning_rate=0.3, check_every=1, **options)


def test_the_rate_rises_over_a_tenth_of_the_run_and_falls_to_zero_along_a_cosine():
    rates = [plan_of(200).rate(step) for step in range(1, 201)]
    rise, fall = np.linspace(0, 1, 41)[1::2], np.cos(np.linspace(0, np.pi / 2, 361)[1::2]) ** 2  # at each step's middle
    assert rates == pytest.approx(0.3 * np.concatenate([rise, fall]))
    assert {plan_of(200, rate_schedule="constant").rate(step) for step in (1, 20, 200)} == {0.3}


def test_faded_copies_count_only_after_the_first_fifteen_percent():
    assert [plan_of(40).weight_of_faded(step) for step in range(1, 41)] == [0] * 6 + [1] * 34


def test_a_schedule_with_one_of_its_phases_has_none_of_the_other():
    assert [ea.Anneal(start=2, end=6, ramp=0.8).at(share) for share in (0.2, 0.6, 0.8)] == pytest.approx([3, 5, 6])
    assert [ea.Anneal(start=2, end=6, hold=0.3).at(share) for share in (0.29, 0.31)] == [2, 6]
    assert (ea.Anneal(start=3).at(0.15), ea.Anneal(end=3).at(0.15)) == pytest.approx((2, 2))


@pytest.mark.parametrize("text", ["2:1:0.5", "2:1:0.6:0.5", "0:1", "1:0"])
def test_a_schedule_that_cannot_be_followed_is_refused(text):
    with pytest.raises(ea.EavaeError, match="beta_z"):
        make_plan(model(), DATA, beta_z=text)


def test_an_epoch_counts_its_last_batch_and_no_batch_is_larger_than_the_training_set():
    plans = [make_plan(model(), DATA, epochs=3, batch_size=size) for size in (5, 23, 100)]
    assert [(plan.batch_size, plan.steps) for plan in plans] == [(5, 15), (23, 3), (23, 3)]


@pytest.mark.filterwarnings("ignore:The paper has no row")
def test_the_papers_preset_validates_on_everything_after_each_epoch_unless_told_otherwise():
    vae = model(preset="paper", hidden=(4,), sigma=None)
    plan = make_plan(vae, DATA, batch_size=5, steps=7)
    assert (plan.steps, plan.check_every, plan.check_images) == (7, 5, len(DATA.val))
    plan = make_plan(vae, DATA, check_every=2, check_images=3)
    assert (plan.check_every, plan.check_images) == (2, 3)


def test_a_run_is_validated_up_to_25_times_and_less_often_where_that_would_be_dear():
    def validations(data, steps, batch_size=23):
        return -(-steps // make_plan(model(data), data, steps=steps, batch_size=batch_size).check_every)

    assert (validations(DATA, 5000), validations(DATA, 5001)) == (25, 25)
    assert validations(DATA, 10) == 1
    assert validations(DATA, 10**6) > 25  # or a kill would cost hours
    many = replace(DATA, val=torch.rand(300, *DATA.shape) ** 2)
    assert validations(many, 2000, 5) < validations(many, 2000) < validations(DATA, 2000)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"steps": 2, "epochs": 2}, "not both"), ({"epochs": 0}, "epochs"), ({"batch_size": 0}, "batch_size")],
)
def test_a_length_that_makes_no_sense_is_refused(options, words):
    with pytest.raises(ea.EavaeError, match=words):
        make_plan(model(), DATA, **options)


def test_only_our_own_trainable_linear_decoder_is_started_from_ica():
    frozen, conv = model(), model(network="conv", hidden=(2,))
    frozen.decoder.weight.requires_grad_(False)
    passed_on = model(decoder=model().decoder)
    assert [make_plan(vae, DATA).warm_start for vae in (model(), frozen, passed_on, conv)] == [True] + [False] * 3
    with pytest.raises(ea.EavaeError, match="needs our linear decoder"):
        make_plan(conv, DATA, warm_start=True)


@pytest.mark.filterwarnings("ignore:.*no closed form")
def test_the_gradient_is_clipped_if_the_prior_of_z_is_lighter_than_a_normal():
    class Light(dist.Normal):
        def log_prob(self, value):
            return -(value**4)

    light = model(latent_prior=Light(0.0, 1.0), encoder="mean-field")
    assert (make_plan(model(), DATA).clip_norm, make_plan(light, DATA).clip_norm) == (None, 100)
    assert make_plan(light, DATA, clip_norm=3).clip_norm == 3


def test_a_presets_beta_that_the_program_ignores_gives_way_aloud_and_a_beta_of_1_is_no_fault():
    class Ignores(ea.EAVAE):
        def model(self, x, *betas, **known):
            super().model(x, **known)

    vae = model(data := replace(DATA, like="mnist"), model_class=Ignores, sigma=None)
    with pytest.warns(ea.EavaeWarning, match="in place of the preset's 4"):
        assert make_plan(vae, data).final_betas == (1, 1)
    assert make_plan(vae, data, beta_z=1, beta_s=1).final_betas == (1, 1)


@pytest.mark.parametrize("split", ["train", "val", "test"])
@pytest.mark.parametrize(("value", "words"), [(-torch.inf, "infinite"), (-1e13, "as large as 1e\\+13")])
def test_one_bad_value_anywhere_is_refused_with_its_split(split, value, words):
    data = ea.Data(*torch.randn(9020, 2).split([9000 if each == split else 10 for each in ("train", "val", "test")]))
    vae = model(data)
    getattr(data, split)[-2, 1] = value
    with pytest.raises(ea.EavaeError, match=f"The {split} vectors have .*{words}"):
        check_data(vae, data)


def test_data_of_another_shape_and_a_datasets_nan_are_refused():
    with pytest.raises(ea.EavaeError, match=r"built for the shape \(1, 2, 3\)"):
        check_data(model(), random_data((1, 3, 2)))
    holed = torch.utils.data.TensorDataset(DATA.val.where(DATA.val > 0.1, torch.nan))
    with pytest.raises(ea.EavaeError, match="The val images have NaN"):
        check_data(model(), ea.Data(DATA.train, holed, DATA.test))


def test_a_jit_elbo_is_replaced_by_the_plain_one_with_its_settings():
    plan, given = make_plan(vae := model(), DATA), JitTrace_ELBO(num_particles=3)
    chosen = choose_loss(vae, DATA, plan, given)
    assert (type(chosen), chosen.num_particles, type(given)) == (Trace_ELBO, 3, JitTrace_ELBO)
    with pytest.raises(ea.EavaeError, match="instance of a Pyro ELBO"):
        choose_loss(vae, DATA, plan, Trace_ELBO)


def test_a_global_site_that_each_batch_counts_is_pointed_out_unless_the_batch_is_everything():
    class CountsEachTime(ea.EAVAE):
        def model(self, x, *args, **kwargs):
            pyro.sample("level", dist.Normal(0.0, 1.0))
            super().model(x, *args, **kwargs)

        def guide(self, x, *args, **kwargs):
            pyro.sample("level", dist.Normal(0.5, 0.1))
            super().guide(x, *args, **kwargs)

    vae = model(model_class=CountsEachTime)
    assert choose_loss(vae, DATA, make_plan(vae, DATA, batch_size=23), None) is None
    with pytest.warns(ea.EavaeWarning, match="'level'.* 4.6 times too much"):
        choose_loss(vae, DATA, make_plan(vae, DATA, batch_size=5), None)


def test_sites_in_another_order_get_pyros_general_elbo_or_keep_the_users():
    class SamplesZFirst(ea.EAVAE):
        def guide(self, x, *args, **kwargs):
            encoding = self.encode(x)
            with pyro.plate("images", len(x)):
                pyro.sample("z", self.z_guide(encoding, None))
                pyro.sample("s", self.s_guide(encoding))

    vae, own = own_code.build(DATA, model_class=SamplesZFirst, encoder="mean-field"), Trace_ELBO(num_particles=2)
    assert choose_loss(vae, DATA, make_plan(vae, DATA), own) is own
    with pytest.warns(ea.EavaeWarning, match="cannot apply"):
        assert type(choose_loss(vae, DATA, make_plan(vae, DATA), None)) is Trace_ELBO
