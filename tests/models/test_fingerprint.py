"""The fingerprint changes when the model does, and only then."""

import copy
import pickle

import own_code
import pyro
import pyro.distributions as dist
import pytest
import torch
from own_code import build
from pyro.infer import SVI, Trace_ELBO
from torch import nn

import pyro_eavae as ea
from pyro_eavae.models.fingerprint import checksum, restore, snapshot

DATA = own_code.images()
X = DATA.test[:7]
SETTINGS = {"sd": 0.1}


class ReadsAGlobal(ea.EAVAE):
    def x_given(self, z, s):
        return dist.Normal(super().x_given(z, s).mean, SETTINGS["sd"]).to_event(3)


class CountsItsCalls(own_code.StudentPixels):
    calls = 0

    def forward(self, signal):
        self.calls += 1
        return super().forward(signal)


def take_a_stock_step(vae):
    SVI(vae.model, vae.guide, pyro.optim.SGD({"lr": 1e-9}), Trace_ELBO()).step(X)


def swap_two_filters(vae):
    vae.decoder.weight.data[:, [0, 1]] = vae.decoder.weight.data[:, [1, 0]]


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({}, take_a_stock_step),
        ({}, swap_two_filters),
        ({}, lambda vae: vae.decoder.weight.data.neg_()),
        ({}, lambda vae: setattr(vae.scale_prior, "concentration", torch.tensor(20.0))),
        ({}, lambda vae: vae.latent_prior.scale.mul_(1.001)),
        ({"sigma": 0.1}, lambda vae: vae.likelihood.log_sigma.add_(1e-4)),
        ({"sigma": 0.1}, lambda vae: setattr(vae.likelihood, "offset", 0.4)),
        ({"latent_prior": own_code.mixture()}, lambda vae: vae.latent_prior.component_distribution.loc.add_(0.5)),
        ({"likelihood": own_code.StudentPixels()}, lambda vae: setattr(vae.likelihood, "degrees", 5.0)),
        ({"likelihood": CountsItsCalls()}, swap_two_filters),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no closed form")
def test_it_follows_the_model_and_nothing_else(options, change):
    vae = build(DATA, "gamma-normal", **options)
    before = vae.queries.fingerprint()
    vae.posterior(X, refine=False)
    vae.training_size = 5
    for same in (vae, copy.deepcopy(vae).eval().double(), pickle.loads(pickle.dumps(vae))):
        assert same.queries.fingerprint() == before
    change(vae)
    assert vae.queries.fingerprint() != before


def test_a_change_to_a_users_code_ends_the_guides_pass(monkeypatch):
    vae = build(DATA, model_class=ReadsAGlobal)
    vae.queries.mark_guide(True)
    assert vae.queries.guide_is_accurate
    monkeypatch.setitem(SETTINGS, "sd", 0.2)
    assert not vae.queries.guide_is_accurate


def test_modules_that_differ_in_their_weights_alone_are_told_apart():
    decoder = own_code.decoder().requires_grad_(False)
    other = copy.deepcopy(decoder)
    first, again = (build(DATA, decoder=each).queries.fingerprint() for each in (decoder, other))
    other[0].bias[0] += 1e-3
    assert first == again != build(DATA, decoder=other).queries.fingerprint()


def test_a_checksum_sees_one_bit_anywhere_in_any_layout():
    values = torch.randn(2100, 2100)  # more than is summed at once
    before = checksum(values)
    assert checksum(values.T.contiguous().T) == before
    values[-1, -1] = values[-1, -1].nextafter(torch.tensor(9.0))
    assert checksum(values) != before


@pytest.mark.parametrize(
    ("edit", "advice"),
    [
        (lambda vae: setattr(vae.scale_prior, "concentration", torch.tensor(20.0)), r"scale_prior=Gamma\(20, 1.41\)"),
        (lambda vae: vae.latent_prior.scale.fill_(3), r"latent_prior=Normal\(0, 3\)"),
    ],
)
def test_a_prior_that_is_edited_in_place_is_refused_before_training(edit, advice):
    vae = build(DATA, "gamma-normal")
    edit(vae)
    with pytest.raises(ea.EavaeError, match=advice):
        ea.fit(vae, DATA, steps=2, out="run", detector=False, callback=pytest.fail)
    assert build(DATA, "gamma-normal").scale_prior.concentration == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda vae: ea.fit(vae, DATA, steps=2, detector=False, callback=pytest.fail),
        lambda vae: vae.posterior(X, refine=False),
        take_a_stock_step,
        copy.deepcopy,
        ea.EAVAE.as_encoder,
    ],
)
@pytest.mark.parametrize(
    ("options", "edit"),
    [
        (lambda: {"learn_prior": "s"}, lambda vae: setattr(vae.scale_prior, "concentration", 20.0)),
        (lambda: {"learn_prior": "z"}, lambda vae: vae.latent_prior.scale.data.fill_(3)),
        (lambda: {"scale_prior": own_code.PyroPrior()}, lambda vae: setattr(vae.scale_prior, "rate", torch.ones(()))),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no closed form")
def test_an_edit_of_a_learned_prior_is_refused_and_the_model_is_as_it_was(options, edit, use):
    vae = build(DATA, "gamma-normal", **options())
    before = vae.queries.fingerprint()
    edit(vae)
    with pytest.raises(ea.EavaeError, match="editing it changed nothing"):
        use(vae)
    assert vae.queries.fingerprint() == before
    vae.posterior(X, refine=False)


@pytest.mark.filterwarnings("ignore:.*no closed form")
def test_a_learned_prior_can_be_read_and_differentiated_while_it_trains():
    vae = build(DATA, "softlaplace-normal", latent_prior=own_code.mixture(), learn_prior="both")
    scale, latent = vae.scale_prior, vae.latent_prior
    (scale.log_prob(scale.sample()) + latent.mixture_distribution.probs[0]).backward()
    assert all(weight.grad is not None for weight in vae.scale.parameters())
    seen = []
    ea.fit(vae, DATA, steps=2, check_every=1, detector=False, callback=lambda _: seen.append(vae.scale_prior.loc))
    assert scale.loc != seen[0] != seen[1]


@pytest.mark.parametrize(
    ("part", "edit"),
    [
        ("likelihood", lambda vae: setattr(vae.likelihood, "degrees", 30.0)),
        ("encoder", lambda vae: setattr(next(m for m in vae.encoder.modules() if type(m) is nn.Softplus), "beta", 9)),
    ],
)
def test_a_setting_that_no_folder_holds_never_comes_back_as_the_default(part, edit):
    vae, plain, edited = (build(DATA, likelihood="student-t", encoder="mean-field") for _ in range(3))
    edit(vae), edit(edited)
    run = ea.fit(vae, DATA, steps=2, out="run", detector=False, tuned=False)
    with pytest.raises(ea.EavaeError, match=f"its {part} is"):
        ea.load("run")
    with pytest.raises(ea.EavaeError, match="another model"):
        ea.load("run", into=plain)
    assert ea.load("run", into=edited).vae.reconstruct(X, refine=False).equal(run.vae.reconstruct(X, refine=False))


def test_a_hook_is_part_of_the_model():
    def hooked():
        vae = build(DATA)
        vae.decoder.register_forward_hook(lambda module, inputs, output: output.relu())
        return vae

    assert hooked().queries.fingerprint() != build(DATA).queries.fingerprint()
    ea.fit(hooked(), DATA, steps=1, detector=False, out="run")
    with pytest.raises(ea.EavaeError, match="needs code"):
        ea.load("run")
    ea.load("run", into=hooked())


@pytest.mark.parametrize("dtype", [torch.long, torch.float32])
def test_a_site_that_only_training_sees_is_part_of_the_model(dtype):
    def weighted(weight):
        class Labelled(ea.EAVAE):
            def model(self, x, *args, labels=None, **kwargs):
                _, z = super().model(x, *args, **kwargs)
                if labels is not None:
                    site = dist.Bernoulli(logits=z[..., 0]) if dtype.is_floating_point else dist.Categorical(z.exp())
                    with pyro.plate("images", len(x)), pyro.poutine.scale(scale=weight):
                        pyro.sample("label", site, obs=labels)

        return build(data, model_class=Labelled)

    splits = {split: getattr(DATA, split) for split in ("train", "val", "test")}
    data = ea.Data(**splits, labels={split: (torch.arange(len(x)) % 2).to(dtype) for split, x in splits.items()})
    ea.fit(weighted(1.0), data, steps=1, detector=False, out="run")
    ea.load("run", into=weighted(1.0))
    with pytest.raises(ea.EavaeError, match="labels"):
        ea.load("run", into=weighted(100.0))


def test_noise_of_a_subclass_is_put_around_a_mean_that_has_the_pictures_level():
    class Doubled(ea.EAVAE):
        def x_given(self, z, s):
            return super().x_given(2 * z, s)

    assert ea.build("gamma-laplace", DATA, model_class=Doubled).architecture.likelihood == "structured"
    assert ea.build("gamma-laplace", DATA, model_class=ReadsAGlobal).architecture.likelihood == "normal"


def test_a_guide_that_fails_its_check_loses_an_earlier_pass():
    vae = build(DATA)
    assert not vae.queries.guide_is_accurate
    vae.queries.mark_guide(True)
    vae.queries.mark_guide(False)
    assert not vae.queries.guide_is_accurate


def test_a_snapshot_is_a_copy_and_one_that_is_refused_leaves_the_model_as_it_was():
    vae = build(DATA)
    saved, before = snapshot(vae), vae.queries.fingerprint()
    vae.decoder.weight.data.add_(1)
    changed = vae.queries.fingerprint()
    with pytest.raises(ea.EavaeError, match="weights do not fit"):
        restore(vae, saved | {"decoder.bias": torch.zeros(2)})
    assert vae.queries.fingerprint() == changed
    restore(vae, saved)
    assert vae.queries.fingerprint() == before


@pytest.mark.filterwarnings("ignore:.*no closed form")
@pytest.mark.parametrize("side", ["model", "guide"])
def test_a_small_change_to_the_code_of_either_side_is_named(side):
    factors = {"model": 1.0, "guide": 1.0}

    class Weighted(ea.EAVAE):
        def model(self, x, *args, **kwargs):
            super().model(x, factors["model"], **kwargs)

        def guide(self, x, *args, **kwargs):
            super().guide(x, factors["guide"], **kwargs)

    vae = build(DATA, model_class=Weighted, scale_prior=own_code.HierarchicalPrior())
    saved = snapshot(vae, with_fingerprint=True)
    vae.training_size = 5000
    restore(vae, saved)
    factors[side] = 1.02
    with pytest.raises(ea.EavaeError, match=f"its {side} gave the site 'z'"):
        restore(vae, saved)


def test_code_with_another_site_is_another_model():
    class Longer(ea.EAVAE):
        def model(self, x, *args, **kwargs):
            super().model(x, *args, **kwargs)
            pyro.factor("penalty", torch.tensor(-1.0))

    with pytest.raises(ea.EavaeError, match="its sites were s, x, z"):
        restore(build(DATA, model_class=Longer), snapshot(build(DATA), with_fingerprint=True))
