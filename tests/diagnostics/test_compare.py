"""The ranking of variants, and `compare`."""

import math
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from helpers import gaussian_truth, linear_model
from torch import nn

import pyro_eavae as ea
from pyro_eavae.diagnostics.ranking import rank
from pyro_eavae.diagnostics.variants import find_variants
from pyro_eavae.infer.ais import held_out

QUICK = {"images": 8, "temperatures": 2}
STILL = {"steps": 1, "learning_rate": 1e-9, "warm_start": False, "tuned": False, "detector": False}
pytestmark = [
    pytest.mark.usefixtures("no_figures"),
    pytest.mark.filterwarnings("ignore:Refinement did not converge"),
]


def short_run(data, seed=0, out=None, **options):
    vae = ea.build("gamma-laplace", data, seed=seed, **{"latents": 4} | options)
    return ea.fit(vae, data, steps=2, seed=seed, warm_start=False, tuned=False, detector=False, out=out)


def seeds_of(count, mean=0.0, seed_sd=0.3):
    return mean + seed_sd * torch.randn(count, 1) + 0.5 * torch.randn(count, 100)


def labels(runs):
    return [(label, len(seeds)) for label, seeds in find_variants(runs).items()]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_equal_models_are_seldom_ordered_and_unequal_ones_are(count):
    def share_ordered(gap):
        pairs = ({"a": seeds_of(count), "b": seeds_of(count, -gap)} for _ in range(100))
        return sum("worse" in rank(pair, dimensions=36)["verdict"] for pair in pairs) / 100

    assert share_ordered(0) <= 0.1
    assert share_ordered(6) >= 0.95


@pytest.mark.parametrize(("correlation", "sizes"), [(0.1, [25] * 20), (0.5, [25] * 20), (0.5, [5] * 17 + [100] * 3)])
def test_equal_models_are_seldom_ordered_on_a_few_patients(correlation, sizes):
    patients = torch.arange(20).repeat_interleave(torch.tensor(sizes))

    def share_ordered(gap, groups, trials):
        shared, alone = torch.randn(trials, 2, 20)[..., patients], torch.randn(trials, 2, len(patients))
        pairs = correlation**0.5 * shared + (1 - correlation) ** 0.5 * alone
        return sum("worse" in rank({"a": a, "b": b - gap}, groups=groups)["verdict"] for a, b in pairs) / len(pairs)

    assert share_ordered(0, patients, 200) <= 0.08 < 0.15 < share_ordered(0, None, 50)
    assert share_ordered(10, patients, 10) == 1


@pytest.mark.parametrize("check", [ea.compare, partial(ea.ppc, replicates=4)], ids=["compare", "ppc"])
def test_the_error_is_that_of_the_groups_means(check):
    vae, data = linear_model()
    patients = torch.arange(100) // 10
    test = data.test[:100] * (1 + patients / 5).reshape(-1, 1, 1, 1)
    groups = {"train": torch.arange(2000) + 10, "val": torch.arange(500) + 2010, "test": patients}
    run = ea.fit(vae, ea.Data(data.train, data.val, test, groups=groups), **STILL)
    report = check([run], images=100)
    means = gaussian_truth(run.vae, test)[2].reshape(10, 10).mean(1)
    assert report["ranking"].table["error"].item() == pytest.approx(scipy.stats.sem(means), rel=0.02)
    assert "100 test observations come from 10 groups" in str(report)


def test_one_group_orders_nothing():
    result = rank({"a": torch.randn(50), "b": torch.randn(50) - 100}, groups=torch.zeros(50, dtype=torch.long))
    assert result["verdict"].values.tolist() == ["no clear difference"] * 2


def test_two_seeds_that_happen_to_agree_do_not_narrow_the_interval():
    """Equal seeds have one degree of freedom each, however many observations there are."""
    observations = torch.tensor([-1.0, 1]).repeat(5000)
    seeds = torch.tensor([[-0.001], [0.001]])
    result = rank({"a": observations + seeds, "b": seeds.expand(-1, 10_000)}).sel(run=["a", "b"])
    assert result["margin"].max() == pytest.approx(math.hypot(1.96 * 0.01, 4.303 * 0.001 * 2**0.5), rel=1e-3)


def test_the_margin_is_welchs():
    a, b = torch.tensor([0.0, 1, 3]), torch.tensor([-2.0, -2.5])
    result = rank({"a": a[:, None].expand(-1, 10), "b": b[:, None].expand(-1, 10)}).sel(run="b")
    low, high = scipy.stats.ttest_ind(b, a, equal_var=False).confidence_interval()
    assert (result["gap"] - result["margin"], result["gap"] + result["margin"]) == pytest.approx((low, high), rel=1e-4)
    assert result["seed_gaps"].values == pytest.approx([-2 - 4 / 3, -2.5 - 4 / 3, math.nan], nan_ok=True)


def test_differences_are_paired_over_observations():
    observations, noise = 100 * torch.randn(200), 0.1 * torch.randn(2, 200)
    result = rank({"a": observations + noise[0], "b": observations + noise[1] - 0.5})
    assert result["verdict"].values.tolist() == ["best", "worse"]
    assert result["gap_error"].sel(run="b") == pytest.approx(0.01, rel=0.2)


def test_the_table_has_the_true_log_likelihood():
    vae, data = linear_model()
    run = ea.fit(vae, data, **STILL)
    (row,) = ea.compare([run], images=len(data.test)).table.itertuples()
    exact = gaussian_truth(run.vae, data.test)[2]
    assert (row.name, row.seed) == ("vae-normal", 0)
    assert row.log_likelihood == pytest.approx(exact.mean().item(), abs=0.02)
    assert row.log_likelihood_error == pytest.approx(exact.std().item() / len(exact) ** 0.5, rel=0.02)
    assert row.elbo_gap == pytest.approx(0, abs=0.05)
    assert row.z_coverage == pytest.approx(0.9, abs=0.03)
    assert row.prior_misses == row.posterior_misses == 0


def test_the_prior_that_made_the_data_ranks_first():
    weight = torch.linalg.qr(torch.randn(8, 4))[0]
    x = dist.LogNormal(0, 1).sample((3000, 1)) * torch.randn(3000, 4) @ weight.T + 0.1 * torch.randn(3000, 8)
    data = ea.Data(x[:2000], x[2000:2500], x[2500:])
    variants = {
        name: {"scale_prior": dist.LogNormal(0, sd)} for name, sd in {"narrow": 0.1, "right": 1, "wide": 4}.items()
    }
    runs = ea.sweep(
        data,
        variants,
        seeds=1,
        model="lognormal-normal",
        latents=5,
        sigma=0.1,
        learn_sigma=False,
        steps=300,
        detector=False,
    )
    ranking = ea.compare(runs, images=200, temperatures=5)["ranking"].results["all runs"]
    assert ranking["run"][0] == "right"
    assert ranking["verdict"].values.tolist() == ["best", "worse", "worse"]


def test_a_run_without_a_finite_estimate_costs_only_its_own_place(tiny):
    sound, broken = short_run(tiny), short_run(tiny)
    broken.vae.likelihood.log_sigma.data.fill_(100)  # σ overflows
    report = ea.compare({"sound": sound, "broken": broken}, **QUICK)
    assert "broken is not ranked" in str(report)
    assert report["ranking"].results["all runs"]["run"].values.tolist() == ["sound"]
    assert report.table["log_likelihood"].isna().tolist() == [False, True]


@pytest.mark.filterwarnings("ignore:.*(stopped at|failed, and)")
def test_a_sweeps_stopped_and_failed_runs_are_named_on_the_page(tiny, tmp_path):
    def interrupt(row):
        raise RuntimeError(f"cannot read {tmp_path / 'my notes' / 'list.txt'}")

    options = {"model": "gamma-laplace", "latents": 4, "warm_start": False, "tuned": False, "detector": False}
    runs = ea.sweep(tiny, {"sound": {}, "failed": {"callback": interrupt}}, seeds=1, steps=2, out="runs", **options)
    vae = ea.build("gamma-laplace", tiny, latents=4)
    with pytest.raises(RuntimeError):
        ea.fit(vae, tiny, steps=1000, warm_start=False, tuned=False, callback=interrupt, out="runs/stopped")
    assert "failed-seed0 is not ranked: RuntimeError: cannot read list.txt" in str(ea.compare(runs, **QUICK))
    report = ea.compare(tmp_path / "runs", "out", **QUICK)
    assert report["ranking"].table.index.tolist() == ["sound"]
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "failed-seed0 is not ranked" in page and "gamma-laplace is not ranked: it stopped" in page
    assert str(tmp_path) not in page + Path("out/results.json").read_text(encoding="utf-8")


def test_seeds_are_one_variant_and_labels_say_what_differs(tiny):
    first, second, other = short_run(tiny), short_run(tiny, seed=1), short_run(tiny, learn_prior="s")
    assert labels([first, other, second]) == [("gamma-laplace", 2), ("gamma-laplace (learn_prior=s)", 1)]
    assert labels([first, first]) == [("gamma-laplace (1)", 1), ("gamma-laplace (2)", 1)]
    with pytest.raises(ea.EavaeError, match="one run for each seed"):
        ea.compare({"twice": [first, first]})
    report = ea.ppc([first, other, second], replicates=10, **QUICK)
    assert sorted(report["ranking"].results["all runs"]["seeds"].values) == [1, 2]
    assert "no clear difference" in str(report)


def test_modules_that_differ_in_pretrained_weights_are_not_seeds(tiny):
    def decoder():
        return nn.Sequential(nn.Linear(3, 36), nn.Unflatten(-1, (1, 6, 6)))

    runs = [short_run(tiny, seed, decoder=decoder()) for seed in range(2)]
    assert [count for _, count in labels(runs)] == [1, 1]
    swept = ea.sweep(
        tiny, {"mine": {"decoder": decoder()}}, seeds=2, model="gamma-laplace", latents=4, out="runs", **STILL
    )
    assert labels(swept["mine"]) == [("mine", 2)]


def test_runs_that_differ_in_a_parent_are_not_seeds(tiny):
    parents = [short_run(tiny, seed, f"parent{seed}").path for seed in (0, 1)]
    options = {"steps": 2, "tuned": False, "detector": False}
    children = [ea.fit(ea.load(parents[seed % 2]).vae, tiny, seed=seed, **options) for seed in range(3)]
    assert [count for _, count in labels(children)] == [2, 1]


def test_other_data_and_other_units_are_refused():
    splits = torch.rand(3, 40, 1, 6, 6)
    data, small = ea.Data(*splits), {"network": "dense"}
    run = short_run(data, likelihood="normal", **small)
    others = {
        "train split": short_run(ea.Data(splits[0].flip(-1), *splits[1:]), likelihood="normal", **small),
        "prepared differently": short_run(ea.Data(*(splits / 2)), likelihood="normal", **small),
        "different units": short_run(data, likelihood="bernoulli", **small),
    }
    for words, other in others.items():
        with pytest.raises(ea.EavaeError, match=words):
            ea.compare([run, other], "out")
    assert not Path("out").exists()


def test_ppc_names_a_run_on_other_data_and_ranks_the_rest(tiny):
    halved = ea.Data(*(split[:] / 2 for split in (tiny.train, tiny.val, tiny.test)), like="patches")
    runs = [short_run(tiny), short_run(halved, latents=5), short_run(tiny, latents=6)]
    report = ea.ppc(runs, replicates=4, **QUICK)
    first, other, third = report["prior"].results
    assert sorted(report["ranking"].table.index) == [first, third]
    assert f"{other} is not ranked: it and {first} cannot be compared, as their data differs" in str(report)


def test_a_large_column_hides_no_change_in_a_small_one():
    table = torch.randn(3, 100, 4) * torch.tensor([1e6, 1, 1, 1])
    runs = [short_run(ea.Data(*each), latents=2) for each in (table, table * torch.tensor([1, 10, 10, 10]))]
    with pytest.raises(ea.EavaeError, match="their data differs"):
        ea.compare(runs)


def test_the_ranking_leaves_out_what_a_small_sigma_gains_for_nothing(tiny):
    report = ea.compare({"small": short_run(tiny, sigma=0.2), "large": short_run(tiny, sigma=0.4)}, **QUICK)
    result = report["ranking"].results["all runs"].sel(run=["small", "large"])
    free = (result["log_likelihood"] - result["in_subspace"]).values
    assert free[0] - free[1] == pytest.approx((36 - 28) * math.log(2), abs=1e-3)
    assert abs(result["gap"]).max() == pytest.approx(abs(result["in_subspace"].diff("run")).item(), rel=1e-4)
    assert "only 28 of its 36" in str(report)


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_with_covariates_is_ranked_against_one_without(tiny, order):
    classes = {split: torch.arange(len(getattr(tiny, split))) % 2 for split in ("train", "val", "test")}
    runs = [short_run(tiny), short_run(replace(tiny, covariates=classes))]
    assert ea.compare(runs[::order], **QUICK)["ranking"].results["all runs"]["in_subspace"].size == 2


def test_folders_are_measured_once_until_their_weights_change(tiny, cli):
    for seed in (0, 1):
        short_run(tiny, seed, f"runs/priors/{seed}")
    arguments = ["compare", "runs/priors", "--images", 8, "--temperatures", 2]
    first, second = cli(*arguments), cli(*arguments)
    assert [output.count("predictive checks and coverage") for output in (first, second)] == [2, 0]
    before = ea.compare(["runs/priors/0", "runs/priors/1"], **QUICK).table["log_likelihood"]
    measured = Path("runs/priors/0/.comparison.json").read_bytes()
    shutil.rmtree("runs/priors/0")
    short_run(tiny, 2, "runs/priors/0")
    Path("runs/priors/0/.comparison.json").write_bytes(measured)
    after = ea.compare("runs/priors", **QUICK).table["log_likelihood"]
    assert (after == before).tolist() == [False, True]
    assert "--overwrite" in cli(*arguments, status=2)


def test_a_guide_that_is_too_narrow_does_not_lower_the_log_likelihood():
    class Narrow(ea.EAVAE):
        def z_guide(self, encoding, s):
            guide = super().z_guide(encoding, s)
            return dist.Normal(guide.mean, guide.stddev / 5).to_event(1)

    vae, data = linear_model(model_class=Narrow)
    run = ea.fit(vae, data, steps=1, learning_rate=1e-9, warm_start=False, detector=False)
    batch = data.observations("test", slice(20))
    exact = gaussian_truth(run.vae, batch.values)[-1]
    assert held_out(run.vae, batch)[0].mean() == pytest.approx(exact.mean().item(), abs=0.1)
