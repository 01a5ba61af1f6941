import tempfile

import torch
from helpers import LATENTS, SCALES, random_data, same_weights
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_eavae as ea
from pyro_eavae.infer.elbo import fixed_elbo
from pyro_eavae.infer.traces import VectorisedProgram

shapes = st.tuples(st.sampled_from([1, 3]), st.integers(5, 19), st.integers(5, 19))
models = st.builds(
    lambda scale, latent, networks, likelihood, latents: (
        {"model": f"{scale}-{latent}", "likelihood": likelihood, "latents": latents} | networks
    ),
    st.sampled_from(SCALES),
    st.sampled_from(LATENTS),
    st.sampled_from([{"network": "conv"}, {"network": "dense"}, {"network": "dense", "encoder": "mean-field"}]),
    st.sampled_from(["normal", "bernoulli"]),
    st.integers(2, 7),
)


@given(models, shapes, st.sampled_from([1, 2, 5]))
def test_shapes(model, shape, count):
    data = random_data(shape)
    vae, x = ea.build(data=data, **model), data.test[:count]
    q, units = vae.posterior(x, refine=False), vae.architecture.units
    assert q.z_mean.shape == q.z_std.shape == (count, units)
    assert (
        q.s_mean.shape
        == q.s_std.shape
        == q.width.shape
        == fixed_elbo(VectorisedProgram(vae, vae.queries.observations(x))).shape
        == (count,)
    )
    assert vae.reconstruct(x, refine=False).shape == vae.sample(count).shape == x.shape
    torch.testing.assert_close(q.width[:1], vae.posterior(x[:1], refine=False).width)


@settings(max_examples=8)
@given(models, shapes)
def test_training_with_a_last_batch_of_one_saves_and_loads(model, shape):
    data = random_data(shape, 17)
    with tempfile.TemporaryDirectory() as out:
        run = ea.fit(ea.build(data=data, **model), data, epochs=2, batch_size=8, out=out, device="cpu")
        loaded = ea.load(out)
    assert run.metrics["step"].tolist() == [6]
    assert loaded.settings == run.settings
    assert same_weights(loaded.vae, run.vae)
    assert ea.score(loaded, data.test, 0.5).equals(ea.score(run, data.test, 0.5))


extremes = st.tuples(st.sampled_from([0, 1e-20, 1, 1000]), st.sampled_from([0, 0.5, -1000, 1000]))


def assert_finite(vae, x, refine=False):
    q = vae.posterior(x, refine=refine)
    for values in (
        *q.mean.values(),
        *q.std.values(),
        vae.reconstruct(x, refine=False),
        fixed_elbo(VectorisedProgram(vae, vae.queries.observations(x))),
    ):
        assert values.isfinite().all()
    assert (q.z_std > 0).all()


@settings(max_examples=40)
@given(models, extremes)
def test_extreme_images_give_finite_results(model, extreme):
    data = random_data((1, 9, 9))
    assert_finite(ea.build(data=data, **model), extreme[0] * data.test[:3] + extreme[1])


@given(extreme=extremes)
def test_trained_models_stay_finite_too(trained, twin, own_run, extreme):
    for run in (trained, twin, own_run):
        assert_finite(run.vae, extreme[0] * run.load_data().test[:20] + extreme[1])


def test_refining_extreme_images_gives_finite_results():
    data = random_data()
    x = torch.cat([scale * data.test[:1] + shift for scale in (0, 1e-20, 1000) for shift in (0, -1000)])
    assert_finite(ea.build("gamma-laplace", data, network="dense", latents=4), x, refine=True)
