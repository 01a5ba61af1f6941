import itertools

import pytest
import torch

import pyro_eavae as ea
from pyro_eavae.data.dataset import Source
from pyro_eavae.data.preparation import Preparation
from pyro_eavae.training.planning import make_plan
from pyro_eavae.training.presets import choose_recipe


def data_like(name):
    side, kind = (
        (40, "patches") if name == "patches" else (32, "images" if name in ("mnist", "chestmnist") else "contrast")
    )
    x = torch.zeros(1, 1, side, side).expand(1024, -1, -1, -1)
    return ea.Data(x, x, x, Preparation(kind), name, source=Source(name=name))


@pytest.mark.parametrize(
    ("data", "model", "twin_of", "row"),
    [
        # D, σ, β1, β2, learning rate, weight decay, batch, epochs
        ("patches", "softlaplace-laplace", None, (1800, 0.4, (1, 1), (10, 1), 3e-5, 1e-6, 512, 5000)),
        ("patches", "lognormal-laplace", None, (1800, 0.4, (1, 1), (10, 1), 3e-5, 1e-6, 512, 5000)),
        ("patches", "vae-laplace", "lognormal-laplace", (1800, 0.4, (0.01, 1), (1, 1), 3e-5, 1e-6, 512, 5000)),
        ("patches", "gamma-laplace", None, (1800, 0.46, (1, 1), (2, 2), 3e-5, 1e-5, 128, 10_000)),
        ("patches", "vae-laplace", None, (1800, 0.46, (1, 1), (2, 2), 3e-5, 1e-5, 128, 10_000)),
        ("mnist", "lognormal-normal", None, (5, None, (4, 4), (1, 1), 1e-3, 1e-5, 128, 500)),
        ("mnist", "vae-normal", None, (5, None, (4, 4), (1, 1), 1e-3, 1e-5, 128, 500)),
        ("chestmnist", "lognormal-normal", None, (5, None, (1, 1), (1, 1), 1e-3, 1e-5, 128, 500)),
        ("cmnist", "lognormal-normal", None, (10, 0.25, (1, 1), (1, 1), 1e-4, 1e-5, 128, 500)),
        ("cfashionmnist", "lognormal-normal", None, (10, 0.25, (1, 1), (1, 1), 1e-4, 1e-5, 128, 500)),
        ("cchestmnist", "lognormal-normal", None, (4, 0.1, (1, 1), (1, 1), 1e-4, 1e-5, 128, 500)),
    ],
)
def test_the_paper_preset_is_the_papers_table(data, model, twin_of, row):
    data = data_like(data)
    vae = ea.build(model, data, preset="paper", twin_of=twin_of)
    settings, plan = vae.architecture, make_plan(vae, data)
    sigma = settings.sigma if settings.likelihood == "normal" else None
    betas = [(beta.start, beta.end) for beta in (plan.beta_z, plan.beta_s)]
    epochs = plan.steps * plan.batch_size / 1024
    assert (settings.latents, sigma, *betas, plan.learning_rate, plan.weight_decay, plan.batch_size, epochs) == row
    assert (settings.encoder, plan.warm_start, plan.rate_schedule, plan.patience) == (
        "mean-field",
        False,
        "constant",
        None,
    )
    assert plan.check_every == 1024 / plan.batch_size
    assert settings.units == settings.latents - (not model.startswith("vae"))
    if data.like == "patches":
        assert sum(weight.numel() for weight in vae.parameters()) == pytest.approx(17.3e6, rel=0.005)
        assert vae.latent_prior.scale.item() == pytest.approx(1 if sigma == 0.4 else 0.5**0.5)


def test_the_papers_arrow_and_gamma_guide():
    data = data_like("patches")
    plan = make_plan(ea.build("softlaplace-laplace", data, preset="paper"), data)
    assert [plan.betas(2 * epoch)[1] for epoch in (100, 150, 200)] == pytest.approx([10, 5.5, 1])
    vae = ea.build("gamma-laplace", data, preset="paper")
    assert vae.s_guide(vae.encode(data.test[:2])).concentration.tolist() == [2, 2]


def test_a_pair_that_the_paper_lacks_says_so():
    with pytest.warns(ea.EavaeWarning, match="no row for gamma-laplace.*mnist"):
        assert ea.build("gamma-laplace", data_like("mnist"), preset="paper").architecture.latents == 5


def test_long_has_the_papers_kind_of_model_and_refuses_other_data(tiny):
    vae = ea.build("gamma-laplace", tiny, preset="long")
    assert (vae.architecture.encoder, make_plan(vae, tiny).warm_start) == ("mean-field", False)
    assert ea.build("lognormal-normal", data_like("mnist"), preset="long").architecture.scale_branch
    with pytest.raises(ea.EavaeError, match="long preset is for patches and the paper's"):
        ea.build("lognormal-normal", data_like("own"), preset="long")


@pytest.mark.parametrize(
    ("name", "preset"), [("own", "quick"), *itertools.product(["patches", "mnist", "cmnist"], ["quick", "long"])]
)
def test_twins_get_equal_settings(name, preset):
    data = data_like(name)
    scaled, plain = (ea.build(model, data, preset=preset) for model in ("lognormal-normal", "vae-normal"))
    own = {"model", "reads_contrast", "scale_prior", "scale_guide"}
    assert scaled.architecture.model_dump(exclude=own) == plain.architecture.model_dump(exclude=own)
    assert make_plan(scaled, data) == make_plan(plain, data)


@pytest.mark.parametrize(("name", "is_tempered"), [("cmnist", True), ("mnist", False)])
def test_s_grows_in_proportion_to_a_huge_contrast_on_the_augmented_sets(name, is_tempered):
    data = data_like(name)
    vae = ea.build("lognormal-normal", data, preset="long", reads_contrast=False)
    vae.encoder.s_head.weight.data[0] = 1  # so that s rises with contrast
    x = torch.randn(1, *data.shape, generator=torch.Generator().manual_seed(0))
    low, high = (vae.s_guide(vae.encode(contrast * x)).loc.exp().item() for contrast in (100, 200))
    assert (high / low == pytest.approx(2, rel=0.1)) == is_tempered


def blank(*shape, count=1024, like="own"):
    x = torch.zeros(1, *shape).expand(count, *shape)
    kind = {"own": "images", "mnist": "images", "chestmnist": "images", "cmnist": "contrast"}.get(like, like)
    return ea.Data(x, x[:8], x[:8], Preparation(kind), like, source=Source(name=like))


def recipe(data, preset="quick", network=None, encoder=None):
    return choose_recipe(data, preset, "gamma-laplace", None, network, encoder)


@pytest.mark.parametrize(
    ("preset", "side", "encoder", "row"),
    [
        # D, peak rate, steps
        ("quick", 8, None, (72, 2e-3, 2500)),
        ("quick", 12, None, (162, 2e-3, 2500)),
        ("quick", 12, "mean-field", (162, 2e-3, 8000)),
        ("quick", 40, None, (1800, 3.3e-4, 2000)),
        ("full", 40, None, (1800, 3.3e-4, 6000)),
        ("long", 10, None, (112, 2e-3, 60_000)),
    ],
)
def test_the_presets_of_patches_are_the_manuals(preset, side, encoder, row):
    found = recipe(blank(1, side, side, like="patches"), preset, encoder=encoder)
    assert (found["latents"], found["learning_rate"], found["steps"]) == pytest.approx(row, rel=0.005)
    assert (found["warm_start"], found["patience"]) == ((False, None) if preset == "long" else (True, 10))
    assert found["fading"] == 0


@pytest.mark.parametrize(
    ("count", "shape", "steps"),
    [
        (100, (1, 32, 32), 1000),
        (3200, (3, 64, 64), 2000),
        (50_000, (1, 32, 32), 4000),
        (50_000, (3, 64, 64), 4000),
        (50_000, (3, 64, 128), 2000),
    ],
)
def test_own_images_get_forty_epochs_within_limits_and_fewer_if_they_are_large(count, shape, steps):
    found = recipe(blank(*shape, count=count))
    assert (found["steps"], found["batch_size"], found["fading"]) == (steps, 64, 0.25)


@pytest.mark.parametrize(("shape", "halvings"), [((8, 8), 3), ((64, 64), 4), ((20, 65), 5), ((256, 30), 6)])
def test_convolutions_halve_the_longer_side_down_to_four(shape, halvings):
    assert len(recipe(blank(1, *shape))["hidden"]) == halvings


@pytest.mark.parametrize(
    ("columns", "rows", "latents"), [(7, 10_000, 5), (100, 50, 17), (100, 330, 21), (1000, 10_000, 129)]
)
def test_vectors_get_a_unit_for_two_columns_if_their_rows_support_it(columns, rows, latents):
    assert recipe(blank(columns, count=rows, like="vectors"))["latents"] == latents


def test_named_images_have_the_papers_model_and_only_augmented_ones_are_clipped():
    digits, augmented = (recipe(blank(1, 32, 32, like=name)) for name in ("mnist", "cmnist"))
    names = "latents", "likelihood", "sigma", "beta_z", "clip_norm", "scale_branch", "steps", "fading"
    assert [digits.get(name) for name in names] == [5, "bernoulli", None, 4, None, None, 4000, 0]
    assert [augmented.get(name) for name in names] == [10, "normal", 0.25, None, 100, True, 8000, 0]


@pytest.mark.parametrize(
    ("name", "side", "rate", "steps"),
    [("mnist", 28, 3e-3, 32_000), ("chestmnist", 64, 3e-3, 8000), ("cmnist", 32, 2e-3, 16_000)],
)
def test_the_long_preset_of_whole_images_is_the_manuals(name, side, rate, steps):
    found = recipe(blank(1, side, side, like=name), "long")
    names = "learning_rate", "steps", "batch_size", "weight_decay", "patience"
    assert [found[name] for name in names] == [rate, steps, 64, 1e-5, None]
