"""What a run records and keeps: its own model, its parent, its user's parts and its tensors."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import scipy.sparse
import torch
from helpers import same_weights
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import Adam
from torch import nn

import pyro_eavae as ea

pytestmark = pytest.mark.filterwarnings("ignore:The KL of z has no closed form")

SPLITS = {"train": slice(140), "val": slice(140, 160), "test": slice(160, 200)}


def train(vae, data, **options):
    return ea.fit(vae, data, **{"steps": 2, "detector": False, "device": "cpu", "warm_start": False} | options)


def small(data, **options):
    return ea.build("gamma-laplace", data, latents=4, **options)


def vectors(shift=0):
    x, classes = torch.randn(200, 5, generator=torch.Generator().manual_seed(0)), (torch.arange(200) + shift) % 3
    covariates = {split: classes[rows] for split, rows in SPLITS.items()}
    return ea.Data(*(x[rows] for rows in SPLITS.values()), covariates=covariates)


def weights_of(vae):
    return torch.cat([weight.detach().flatten() for weight in vae.parameters()])


class Heavy(nn.Module):
    def __init__(self, df):
        super().__init__()
        self._df = df

    def forward(self):
        return dist.StudentT(self._df)


class HeavyByBuffer(nn.Module):
    def __init__(self, df):
        super().__init__()
        self.register_buffer("df", torch.tensor(df))

    def forward(self):
        return dist.StudentT(self.df)


def decoder(activation):
    return nn.Sequential(nn.Linear(3, 36), activation, nn.Unflatten(1, (1, 6, 6)))


def squashing(gain):
    class Squash(nn.Module):
        def forward(self, x):
            return gain * x.tanh()

    return Squash()


def widened(sd):
    class Wide(ea.EAVAE):
        def z_prior(self):
            return dist.Laplace(torch.zeros(3), sd).to_event(1)

    return Wide


def test_training_a_model_again_leaves_its_earlier_runs_as_they_were(tiny):
    vae = small(tiny)
    first = train(vae, tiny, out="first")
    after_first = weights_of(vae)
    second = train(vae, tiny)
    assert same_weights(second.vae, vae) and not weights_of(vae).equal(after_first)
    loaded = ea.load("first")
    for run in (first, loaded):
        its_model = run.vae
        later = train(its_model, tiny)
        assert weights_of(run.vae).equal(after_first)
        assert same_weights(its_model, later.vae) and not same_weights(run.vae, later.vae)


def test_two_fits_of_one_model_are_compared_as_two(tiny):
    vae = small(tiny)
    runs = [train(vae, tiny), train(vae, tiny, steps=40)]
    first, second = ea.compare(runs, images=20, temperatures=2).table["log_likelihood"]
    assert abs(first - second) > 0.1


def test_a_module_that_two_models_share_does_not_change_the_first_run(tiny):
    shared = decoder(nn.Tanh())
    first = train(small(tiny, decoder=shared), tiny)
    before = weights_of(first.vae)
    train(small(tiny, decoder=shared), tiny)
    assert weights_of(first.vae).equal(before)


def test_going_on_inherits_the_plan_and_records_the_parent(tiny, tmp_path):
    own = {"batch_size": 17, "learning_rate": 0.004, "fading": 0.3, "weight_decay": 0.01}
    parent = train(small(tiny), tiny, out="parent", beta_s="5:2", **own)
    child = ea.fit(ea.load("parent").vae, tiny, steps=3, detector=False, out="child")
    plan = ea.load("child").settings.plan
    assert {name: getattr(plan, name) for name in own} == own
    assert (plan.steps, plan.beta_s.start, plan.beta_s.end) == (3, 2, 2)
    assert parent.settings.parent is None and child.settings.parent.path == str((tmp_path / "parent").resolve())

    train(small(tiny, seed=1), tiny, out="other", beta_s="5:2", **own)
    with pytest.raises(ea.EavaeError, match="parent is"):
        ea.fit(ea.load("other").vae, tiny, steps=3, out="child", resume=True)


def test_an_interrupted_model_resumes_its_own_run(tiny):
    def interrupt(_):
        raise KeyboardInterrupt

    vae = small(tiny)
    with pytest.raises(KeyboardInterrupt):
        train(vae, tiny, steps=4, check_every=2, out="run", callback=interrupt)
    resumed = train(vae, tiny, steps=4, check_every=2, out="run", resume=True)
    assert resumed.settings.parent is None
    assert same_weights(resumed.vae, train(small(tiny), tiny, steps=4, check_every=2).vae)


@pytest.mark.parametrize(
    ("part", "make", "first", "second"),
    [
        ("latent_prior", Heavy, 3.0, 30.0),
        ("latent_prior", HeavyByBuffer, 3.0, 30.0),
        ("latent_prior", lambda top: dist.Normal(0.0, torch.linspace(1, top, 3)), 2, 3),
        ("model_class", widened, 1.0, 2.0),
        ("decoder", lambda slope: decoder(nn.LeakyReLU(slope)), 0.1, 0.2),
        ("decoder", lambda gain: decoder(squashing(gain)), 1, 2),
    ],
)
def test_own_parts_count_by_their_values_and_code_and_not_by_their_random_weights(tiny, part, make, first, second):
    def sweep(value, seed):
        options = {"steps": 1, "latents": 4, "detector": False, "warm_start": False, "tuned": False, part: make(value)}
        return ea.sweep(tiny, {"own": {"model": "gamma-laplace"}}, seeds=[seed], out="out", **options)

    sweep(first, seed=0)
    assert sweep(first, seed=1)["own"][0].settings.plan.seed == 1
    with pytest.raises(ea.EavaeError, match="other settings"):
        sweep(second, seed=2)


def test_the_guide_check_is_recorded_and_comes_back_with_the_model():
    """A linear Gaussian model with one unit has a Normal posterior, which a trained guide can match."""
    noise = torch.randn(1200, 5, generator=torch.Generator().manual_seed(0))
    x = (noise[:, :1] + 0.5 * noise[:, 1:]).reshape(-1, 1, 2, 2)
    data = ea.Data(x[:1000], x[1000:1100], x[1100:], pixel_range=(-9, 9))
    for steps, is_accurate in ((1, False), (400, True)):
        vae = ea.build("vae-normal", data, network="dense", encoder="mean-field", latents=1, hidden=(16,), sigma=0.5)
        run = train(vae, data, steps=steps, learning_rate=0.03, fading=0, out=f"run{steps}")
        loaded = ea.load(run.path)
        assert loaded.settings.guide_check == run.settings.guide_check
        assert [each.queries.guide_is_accurate for each in (vae, run.vae, loaded.vae)] == [is_accurate] * 3


def test_vectors_and_covariates_come_back_with_the_run():
    data = vectors()
    run = train(small(data), data, out="run", keep_data=True)
    loaded = ea.load("run")
    again = loaded.load_data()
    assert all(getattr(again, split).equal(getattr(data, split)) for split in SPLITS)
    assert all(again.covariates[split].equal(data.covariates[split]) for split in SPLITS)
    means = [each.vae.posterior(data.test, covariates=data.covariates["test"], refine=False) for each in (run, loaded)]
    assert means[0].z_mean.equal(means[1].z_mean)
    with pytest.raises(ea.EavaeError, match="covariates"):
        train(small(data), vectors(shift=1), out="run", resume=True)


def test_a_run_never_takes_the_tensors_of_one_that_replaced_it(tiny):
    first, second = (ea.Data(x, tiny.val, tiny.test, like="patches") for x in tiny.train.chunk(2))
    train(small(first), first, out="run", keep_data=True)
    earlier = ea.load("run")
    train(small(second), second, out="run", overwrite=True, keep_data=True)
    with pytest.raises(ea.EavaeError, match="now holds a run of other data"):
        earlier.load_data()


def test_resuming_refuses_a_prior_whose_tensors_have_changed(tiny):
    def fit_with(top):
        vae = small(tiny, latent_prior=dist.Normal(0.0, torch.linspace(1, top, 3)))
        return train(vae, tiny, out="run", resume=True)

    first = fit_with(2)
    assert same_weights(fit_with(2).vae, first.vae)
    with pytest.raises(ea.EavaeError, match="another model"):
        fit_with(3)


def test_a_folder_holds_no_data_unless_asked_and_takes_back_only_its_own():
    labels = {split: torch.arange(200)[rows] % 7 for split, rows in SPLITS.items()}
    data = replace(vectors(), labels=labels)
    train(small(data), data, out="run")
    saved = b"".join(path.read_bytes() for path in Path("run").iterdir())
    assert all(each.numpy().tobytes() not in saved for each in (data.test[3], labels["val"], data.covariates["val"]))
    with pytest.raises(ea.EavaeError, match="data=.*keep_data=True"):
        ea.load("run").load_data()
    assert ea.load("run", data=data).load_data() is data

    changed = data.val.clone()
    changed[7, 2] += 1e-3
    others = {"val": changed}, {"train": data.train.flip(0)}, {"labels": labels | {"val": labels["val"].flip(0)}}
    for other in [vectors(shift=1), *(replace(data, **each) for each in others)]:
        with pytest.raises(ea.EavaeError, match="other data"):
            ea.load("run", data=other)

    train(small(data), data, out="run", resume=True, keep_data=True)
    again = ea.load("run").load_data()
    assert again.val.equal(data.val) and again.labels["val"].equal(labels["val"])
    train(small(data), data, out="run", overwrite=True)
    assert not Path("run/data.safetensors").exists()


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_kept_table_comes_back_with_its_names_and_holes_or_as_sparse_as_it_was(is_sparse):
    x = np.random.default_rng(0).normal(size=(200, 30))
    frame = pd.DataFrame(np.where(x > 2, np.nan, x), index=[f"row {n}" for n in range(200)]).add_prefix("gene ")
    if is_sparse:
        data = ea.load_data(scipy.sparse.csr_array(x * (x > 1)))
    else:
        data = ea.load_data(frame.assign(kind=["B", "T"] * 100), labels="kind")
    train(small(data), data, out="run", keep_data=True)
    again = ea.load("run").load_data()
    torch.testing.assert_close(again.test[:], data.test[:], equal_nan=True, rtol=0, atol=0)
    assert (again.columns, again.class_names, type(again.test)) == (data.columns, data.class_names, type(data.test))
    assert again.groups_of("test").equal(data.groups_of("test"))
    assert is_sparse or again.index["test"].equals(data.index["test"])


def test_covariates_that_changed_in_the_file_are_refused():
    x, classes = np.random.default_rng(0).poisson(0.3, (200, 5)), np.arange(200) % 3  # many rows are equal
    np.savez("x.npz", x=x, covariates=classes)
    data = ea.load_data("x.npz")
    train(small(data), data, out="run")
    assert ea.load("run").load_data().covariates["test"].equal(data.covariates["test"])
    np.savez("x.npz", x=x, covariates=np.roll(classes, 1))
    with pytest.raises(ea.EavaeError, match="covariates.*changed"):
        ea.load("run").load_data()


def test_a_run_is_saved_afterwards_as_fit_would_have_saved_it(tiny):
    run = train(small(tiny), tiny, detector=True)
    train(small(tiny), tiny, detector=True, out="direct")
    assert run.save("kept") == run.path == Path("kept")
    for file in [*Path("direct").glob("*.safetensors"), Path("direct/run.json")]:
        assert file.read_bytes() == Path("kept", file.name).read_bytes()
    assert ea.load("kept").metrics.values == pytest.approx(run.metrics.values)
    assert train(run.vae, tiny).settings.parent.path == str(Path("kept").resolve())
    with pytest.raises(ea.EavaeError, match="already holds a run"):
        run.save("direct")


def test_after_stock_svi_steps_the_detector_is_neither_used_nor_saved(tiny):
    run = train(small(tiny), tiny, detector=True)
    before = ea.score(run, tiny.test[:5])
    assert ea.score(run, tiny.test[:5]).equals(before)
    SVI(run.vae.model, run.vae.guide, Adam({"lr": 0.01}), Trace_ELBO()).step(tiny.train[:8])
    for use in (lambda: run.save("kept"), lambda: ea.score(run, tiny.test[:5])):
        with pytest.raises(ea.EavaeError, match="changed"):
            use()


def test_a_run_shows_itself_in_a_notebook(tiny):
    run = train(small(tiny), tiny, steps=4, check_every=2, variant="<b>mine")
    page, check = run._repr_html_(), run.settings.guide_check
    shown = [
        "&lt;b&gt;mine",
        "4 of 4 steps",
        f"{run.metrics['val_loss'].min():.2f}",
        f"{check.coverage['z']:.2f} for z",
    ]
    assert [text for text in [*shown, "not passed", "800 train"] if text not in page] == []


def test_a_detector_can_be_added_to_a_finished_run(tiny):
    first = train(small(tiny), tiny, out="run")
    with pytest.raises(ea.EavaeError, match="detector"):
        ea.score(first, tiny.test[:2])
    train(small(tiny), tiny, out="run", resume=True, detector=True)
    assert same_weights(ea.load("run").vae, first.vae)
    assert ea.score(ea.load("run"), tiny.test[:2])["p_value"].notna().all()


@pytest.mark.usefixtures("no_figures")
@pytest.mark.filterwarnings("ignore::pyro_eavae.EavaeWarning")
def test_a_sweep_on_vectors_can_be_checked_and_compared_from_its_folders_alone(cli):
    variants = {"scaled": {"model": "gamma-laplace"}, "plain": {"model": "vae-laplace"}}
    ea.sweep(
        vectors(), variants, seeds=1, out="both", keep_data=True, latents=4, steps=2, detector=False, warm_start=False
    )
    cli("ppc", "both/scaled-seed0", "--images", 5, "--replicates", 20, "--temperatures", 2, "--out", "ppc")
    cli("audit", "both/scaled-seed0", "--images", 5, "--draws", 8, "--nuts-images", 0, "--out", "audit")
    table = ea.compare(["both/scaled-seed0", "both/plain-seed0"], images=5, temperatures=2).table
    assert sorted(table["name"]) == ["plain", "scaled"] and table["log_likelihood"].notna().all()


def test_saving_a_run_over_itself_keeps_the_data_that_it_holds():
    data = vectors()
    train(small(data), data, out="run", keep_data=True)
    ea.load("run").save("run", overwrite=True)
    assert ea.load("run").load_data().test.equal(data.test)
    assert not (ea.load("run").save("shared") / "data.safetensors").exists()


def test_a_run_that_its_callback_stopped_stays_stopped_after_a_kill(monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    data, options = vectors(), {"steps": 6, "check_every": 2, "out": "run", "resume": True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pyro_eavae.api.fit.check_guide", killed)
        train(small(data), data, callback=lambda row: True, **options)
    assert train(small(data), data, **options).metrics["step"].tolist() == [2]


def test_pictures_with_holes_are_refused_by_the_structured_likelihood_whichever_it_was_built_on():
    x = torch.rand(60, 1, 8, 8)
    whole, holed = (ea.Data(each[:40], each[40:50], each[50:]) for each in (x, x.masked_fill(x > 0.99, torch.nan)))
    for built_on in (whole, holed):
        with pytest.raises(ea.EavaeError, match="cannot train on pictures with NaN"):
            train(ea.build("lognormal-normal", built_on), holed)


def test_a_column_that_few_rows_have_is_modelled():
    x = np.random.default_rng(0).normal(size=(60_000, 4))
    column, x[:, 2] = x[1:20:2, 2] + 500, np.nan
    x[1:20:2, 2] = column  # `build` samples every second training row, which misses all of these
    data = ea.Data(x[:40_000], x[40_000:50_000], x[50_000:])
    assert ea.build("lognormal-normal", data).likelihood.offset[2] == pytest.approx(500, abs=3)
