"""A user's own Pyro parts train, save and get checked like ours."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import own_code
import pyro
import pyro.distributions as dist
import pytest
import torch
from own_code import OPTIONS, SHAPE, UNITS, build
from pyro.infer import SVI, JitTrace_ELBO, RenyiELBO, TraceEnum_ELBO, TraceMeanField_ELBO
from torch import nn

import pyro_eavae as ea

pytestmark = pytest.mark.filterwarnings("ignore:.*no closed form")
DATA = own_code.images()
X = DATA.test[:7]


def fit(vae, data=DATA, **options):
    return ea.fit(vae, data, **{"steps": 4, "batch_size": 16, "tuned": False, "fading": 0} | options)


@pytest.mark.parametrize("kind", OPTIONS)
def test_it_is_trained_saved_and_checked(kind):
    run = fit(build(DATA, **OPTIONS[kind]()), out="run")
    with pytest.raises(ea.EavaeError, match=f"{next(iter(OPTIONS[kind]()))} is your own class"):
        ea.load("run")
    loaded = ea.load("run", into=build(DATA, seed=1, **OPTIONS[kind]()))
    for vae in (loaded.vae, pickle.loads(pickle.dumps(run.vae)), copy.deepcopy(run.vae)):
        assert vae.reconstruct(X, refine=False).equal(run.vae.reconstruct(X, refine=False))
        assert not set(vae.parameters()) & set(run.vae.parameters())
    q, seen = run.vae.posterior(X), torch.arange(6) < 4
    assert (q.z_mean.shape, q.s_mean.shape, run.vae.decode(q.z_mean, q.s_mean).shape) == ((7, UNITS), (7,), X.shape)
    for refine in (False, True):
        first, second = (
            run.vae.posterior(X[:1].where(seen, fill), mask=seen, refine=refine) for fill in (9, torch.nan)
        )
        assert first.z_mean.equal(second.z_mean)
    assert ea.score(loaded, X)["outlier_score"].tolist() == ea.score(run, X)["outlier_score"].tolist()
    latents = set(pyro.poutine.util.prune_subsample_sites(pyro.poutine.trace(vae.model).get_trace(X)).stochastic_nodes)
    assert set(ea.to_arviz(run.vae, X, 2).posterior.data_vars) == latents
    assert ea.ppc(run, images=4, replicates=4, temperatures=1)["ranking"].results
    assert ea.audit(run, images=5, draws=4, chains=2, nuts_images=0).facts["verdict"] == "unknown"


def test_a_mask_reaches_a_program_that_knows_nothing_of_masks():
    class Forgetful(ea.EAVAE):
        def model(self, x, beta_z=1.0, beta_s=1.0):
            super().model(x)

        def guide(self, x, *args, **kwargs):
            super().guide(x)

    seen = torch.arange(6) < 2
    for refine in (False, True):
        ours, theirs = (
            build(DATA, model_class=c).posterior(X, mask=seen, refine=refine) for c in (ea.EAVAE, Forgetful)
        )
        torch.testing.assert_close([theirs.mean, theirs.std], [ours.mean, ours.std], atol=2e-3, rtol=0.02)  # by draws


class Gambles(ea.EAVAE):
    def x_given(self, z, s):
        return super().x_given(z * (random.random() < 2), s)


def test_dropout_and_batch_norm_train_and_then_rest():
    vae = build(DATA, **OPTIONS["networks"]())
    fit(vae, batch_size=79, tuned=True, fading=0.25)
    assert vae.decoder[1].num_batches_tracked == 4  # the steps, and neither their faded copies nor the trials
    vae.train()
    torch.testing.assert_close(vae.reconstruct(X, refine=False)[:2], vae.reconstruct(X[:2], refine=False))
    assert vae.decoder[3].training


@pytest.mark.parametrize("kind", ["prior of a parameter", "PyroModule prior", "likelihood with pyro.param"])
def test_stock_svi_trains_every_weight_and_fit_goes_on_from_there(kind):
    other, vae = (build(DATA, **OPTIONS[kind]()) for _ in range(2))
    svi = SVI(vae.model, vae.guide, pyro.optim.Adam({"lr": 0.01}), TraceMeanField_ELBO())
    for _ in range(2):
        svi.step(X)
    assert not any(ours.equal(theirs) for ours, theirs in zip(vae.parameters(), other.parameters()))
    filters = pickle.loads(pickle.dumps(vae.decoder)).weight
    assert fit(vae, learning_rate=1e-9).vae.decoder.weight.allclose(filters, atol=1e-6)
    assert not fit(other, learning_rate=1e-9).vae.decoder.weight.allclose(filters, atol=0.03)


def test_a_decoder_that_is_passed_on_keeps_its_weights():
    decoder = build(DATA).decoder
    filters = decoder.weight.clone()
    for _ in range(3):  # the earlier models, which lent the same weights to Pyro, are collected meanwhile
        fit(build(DATA, decoder=decoder), learning_rate=1e-9)
    assert decoder.weight.allclose(filters, atol=1e-6)


def test_pyro_param_is_the_trained_one_outside_the_program_too():
    vae = fit(build(DATA, likelihood=own_code.ParamPixels()), steps=20, learning_rate=0.05).vae
    level = vae.likelihood.get_parameter("param:level").sigmoid().item()
    assert vae.decode(torch.zeros(UNITS), torch.zeros(())).mean() == pytest.approx(level)
    assert level != pytest.approx(0.4, abs=1e-3)  # its first value
    assert "level" not in pyro.get_param_store()


def exp_of(prior):
    return dist.TransformedDistribution(prior, dist.transforms.ExpTransform())


@pytest.mark.parametrize(
    ("argument", "trained", "passed"),
    [
        ("scale_prior", exp_of(dist.Normal(0.0, 1.0)), exp_of(dist.Normal(0.0, 1.1))),
        ("latent_prior", own_code.mixture(1.0), own_code.mixture(1.2)),
        ("likelihood", own_code.StudentPixels(3.0), own_code.StudentPixels(4.0)),
        ("decoder", own_code.decoder(nn.Tanh), own_code.decoder(nn.ReLU)),
        ("decoder", own_code.decoder(), None),
        ("model_class", own_code.LaplaceImages, ea.EAVAE),
        ("model_class", ea.EAVAE, own_code.LaplaceImages),
        ("model_class", own_code.Scaled, own_code.LaplaceImages),
        ("model_class", Gambles, own_code.LaplaceImages),
    ],
)
def test_a_run_never_comes_back_as_another_model(argument, trained, passed):
    fit(build(DATA, **{argument: trained}), steps=1, out="run")
    other = build(DATA, **{argument: passed})
    with pytest.raises(ValueError, match="another model"):
        ea.load("run", into=other)
    assert other.parts.are_as_built


class Unguided(own_code.ExtraLocal):
    guide = ea.EAVAE.guide


class TakesNoBetas(ea.EAVAE):
    def model(self, x):
        super().model(x)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"decoder": nn.Linear(UNITS, 30)}, r"z \(N, 3\) to images \(N, 1, 5, 6\).*gave a tensor \(7, 30\)"),
        ({"likelihood": nn.Identity()}, "to a Distribution of single pixels"),
        ({"likelihood": own_code.StudentPixels}, "an instance of nn.Module"),
        ({"encoder": nn.Identity()}, r"to features \(N, F\)"),
        ({"latent_prior": dist.Normal(torch.zeros(4), 1)}, r"its shape is \(4,\).*\(3,\)"),
        ({"latent_prior": nn.Linear(2, 2)}, "must take no arguments"),
        ({"scale_prior": dist.Gamma(nn.Parameter(torch.ones(())).exp(), 1.0)}, "cannot be learned"),
        ({"model_class": Unguided}, "samples 'extra', and the guide does not"),
        ({"model_class": TakesNoBetas}, r"\(self, x, \*args, \*\*kwargs\)"),
        ({"model_class": own_code.FromScratch, "latents": 9}, "must have 8 numbers.*latents=4"),
    ],
)
def test_build_says_what_it_expected(options, words):
    with pytest.raises(ValueError, match=words):
        build(DATA, **options)


class SamplesZFirst(ea.EAVAE):
    """Its s depends on z, and in our guide z depends on s."""

    def model(self, x, *args, **kwargs):
        with pyro.plate("images", len(x)):
            z = pyro.sample("z", self.z_prior())
            s = pyro.sample("s", dist.LogNormal(z[..., 0], 1.0))
            pyro.sample("x", self.x_given(z, s), obs=x)


def test_sites_in_another_order_are_not_trained_by_the_mean_field_elbo():
    with pytest.warns(ea.EavaeWarning, match="the model's order, which is z, s. Training takes Pyro's Trace_ELBO"):
        fit(build(DATA, model_class=SamplesZFirst), steps=1, detector=False)


class GuidesTheSpread(ea.EAVAE):
    def guide(self, x, *args, **kwargs):
        with self.once_per_data_set(x):
            pyro.sample("spread", dist.LogNormal(pyro.param("centre", torch.tensor(0.0)), 0.1))
        super().guide(x, *args, **kwargs)


def test_a_run_lists_what_a_hierarchical_prior_learned_unless_a_subclass_guides_it():
    ours, theirs = (
        fit(build(DATA, scale_prior=own_code.HierarchicalPrior(), model_class=each), detector=False)
        for each in (ea.EAVAE, GuidesTheSpread)
    )
    assert ours.settings.learned_priors == {"s": {"scale": f"{ours.vae.queries.prior_of('s').scale:.4g}"}}
    assert not theirs.settings.learned_priors
    assert theirs.vae.get_parameter("param:centre") != 0


@pytest.mark.parametrize("loss", [RenyiELBO(num_particles=3), JitTrace_ELBO()])
def test_another_elbo_trains_and_validates(loss):
    run, usual = fit(build(DATA), loss=loss, batch_size=70), fit(build(DATA), batch_size=70)
    assert type(loss).__name__ in run.settings.loss
    assert not run.vae.decoder.weight.equal(usual.vae.decoder.weight)
    row = run.metrics.iloc[-1]
    assert 1e-3 < abs(row.val_loss - row.reconstruction - row.kl_z - row.kl_s) < 5


def test_a_discrete_site_is_enumerated_and_what_cannot_apply_says_so():
    x = (torch.arange(120) % 2.0)[:, None, None, None] + 0.2 * torch.randn(120, *SHAPE)
    data = ea.Data(x[:60], x[60:90], x[90:])
    vae = build(data, model_class=own_code.Clusters, encoder="mean-field")
    with pytest.raises(ValueError, match="TraceEnum_ELBO"):
        fit(vae, data)
    run = fit(vae, data, loss=TraceEnum_ELBO(max_plate_nesting=1), warm_start=False)
    row = run.metrics.iloc[-1]
    assert row.val_loss == pytest.approx(row.reconstruction + row.kl_z + row.kl_s + row.kl_is_bright, abs=1)
    assert (ea.to_arviz(vae, x[:4], 5).posterior["is_bright"] == [0, 1, 0, 1]).all()
    assert vae.reconstruct(x[:4]).mean((1, 2, 3)).tolist() == pytest.approx([0, 1, 0, 1], abs=0.1)
    assert "is not ranked" in str(ea.ppc(run, images=4, replicates=4))
    for call in (lambda: ea.audit(run), lambda: ea.log_likelihood(vae, x)):
        with pytest.raises(ValueError, match="cannot apply to the discrete site 'is_bright'"):
            call()


def test_a_callback_sees_each_check_and_only_true_stops():
    vae, rows = build(DATA, likelihood=own_code.StudentPixels()), []

    def callback(row):
        rows.append(row)
        vae.likelihood.degrees += 1
        return row["step"] == 3 or len(rows)

    run = fit(vae, steps=6, check_every=1, callback=callback, out="run")
    assert rows == run.metrics.to_dict("records")
    assert len(rows) == 3
    assert ea.load("run", into=build(DATA, likelihood=own_code.StudentPixels(6.0))).vae.likelihood.degrees == 6


def test_threads_leave_pyro_as_it_was():
    vae = build(DATA, **OPTIONS["hierarchical prior"]())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: (vae.sample(50), vae.reconstruct(X, refine=False)), range(40)))
    assert all(mean.equal(vae.reconstruct(X, refine=False)) for _, mean in results)
    assert not pyro.poutine.runtime.am_i_wrapped()


def test_a_float64_default_changes_nothing():
    expected = ea.score(fit(build(DATA, likelihood=own_code.StudentPixels())), X)["outlier_score"]
    torch.set_default_dtype(torch.float64)
    try:
        run = fit(build(DATA, likelihood=own_code.StudentPixels()))
        assert ea.score(run, X.double())["outlier_score"].equals(expected)
        assert run.vae.decode(torch.zeros(UNITS)).isfinite().all()
        assert ea.log_likelihood(run.vae, X.double(), 2).isfinite().all()
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_pixel_just_past_white_keeps_the_background():
    for row in (0, 1):
        x = DATA.train.clone()
        x[row, 0, 0, 0] = 1.01
        assert build(ea.Data(x, DATA.val, DATA.test)).architecture.background == 0.5


def test_bad_pixels_are_named_before_training():
    with pytest.raises(ValueError, match="up to 255"):
        build(ea.Data(255 * DATA.train, 255 * DATA.val, 255 * DATA.test, pixel_range=(0, 255)))
    with pytest.raises(ValueError, match="test images have infinite"):
        fit(build(DATA), ea.Data(DATA.train, DATA.val, DATA.test.index_fill(0, torch.tensor(3), torch.inf)))


@pytest.mark.filterwarnings("ignore:Encountered")
@pytest.mark.parametrize("prior", [dist.Weibull(1.0, 60.0), dist.HalfNormal(1e-20)])
def test_a_diverging_prior_takes_the_blame(prior):
    with pytest.raises(ea.EavaeError, match=f"The prior {type(prior).__name__}.* may be too extreme"):
        fit(build(DATA, scale_prior=prior), steps=20)


FLOWS = {
    "autoregressive": lambda: dist.transforms.affine_autoregressive(UNITS, hidden_dims=[8]),
    "no inverse": lambda: dist.transforms.planar(UNITS),
    "batch norm": lambda: dist.transforms.batchnorm(UNITS),
}


@pytest.mark.filterwarnings("ignore:The model's step cannot be traced")
@pytest.mark.parametrize("name", FLOWS)
def test_a_guide_with_one_of_pyros_flows_trains_and_loads(name):
    class Flowing(ea.EAVAE):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.flow = FLOWS[name]()

        def z_guide(self, encoding, s):
            return dist.TransformedDistribution(super().z_guide(encoding, s), [self.flow])

    run = fit(build(DATA, model_class=Flowing), tuned=True, detector=False, out="run")
    loaded = ea.load("run", into=build(DATA, model_class=Flowing))
    first, second = (each.vae.posterior(X[:1], refine=False) for each in (run, loaded))
    torch.testing.assert_close(first.z_mean, second.z_mean)


def test_a_guide_that_only_sometimes_departs_from_ours_has_its_own_moments():
    class Switching(ea.EAVAE):
        def model(self, x, *args, **kwargs):
            super().model(x, *args, **kwargs)
            with pyro.plate("switches", len(x)):
                pyro.sample("k", dist.Bernoulli(0.1))

        def guide(self, x, *args, **kwargs):
            encoding = self.encode(x)
            with pyro.plate("images", len(x)):
                z_guide = encoding.z(pyro.sample("s", encoding.s))
                k = pyro.sample("k", dist.Bernoulli(0.1))
                pyro.sample("z", dist.Normal(z_guide.mean + 3 * k[..., None], z_guide.stddev).to_event(1))

    switching, plain = (build(DATA, model_class=each) for each in (Switching, ea.EAVAE))
    shift = switching.posterior(X[:1], refine=False).z_mean - plain.posterior(X[:1], refine=False).z_mean
    assert shift == pytest.approx(torch.full_like(shift, 0.3), abs=0.03)
