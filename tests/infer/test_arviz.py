import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.stats
import torch
from helpers import random_data

import pyro_eavae as ea
from pyro_eavae.infer.arviz import convergence, import_arviz

az = import_arviz()  # under a lock: two workers that import it for the first time race on a file
matplotlib.use("agg")
IS_OLD = az.__version__.startswith("0.")


@pytest.mark.parametrize("name", ["gamma-laplace", "vae-normal"])
@pytest.mark.parametrize("likelihood", ["normal", "bernoulli"])
def test_groups_dimensions_and_netcdf(name, likelihood):
    data = random_data((3, 8, 7))
    converted = ea.to_arviz(ea.build(name, data, likelihood=likelihood, latents=4), data.test[:5], draws=10)
    converted.to_netcdf("saved.nc")
    saved = az.from_netcdf("saved.nc")
    for group in ("posterior", "prior"):
        assert saved[group]["z"].dims == ("chain", "draw", "image", "unit")
        assert ("s" in saved[group]) == (name != "vae-normal")
        assert saved[f"{group}_predictive"]["x"].shape == (2, 10, 5, 3, 8, 7)
    assert saved["conditional_log_likelihood"]["x"].dims == ("chain", "draw", "image")
    assert saved["observed_data"]["x"].dims == ("image", "channel", "row", "column")
    assert np.array_equal(saved["observed_data"]["x"], data.test[:5])


def test_arviz_summaries_match_the_posteriors_moments(trained):
    vae, x = trained.vae, trained.load_data().test[:6]
    q, converted = vae.posterior(x), ea.to_arviz(vae, x, 2000)
    table = az.summary(converted, var_names=["s"], kind="stats", round_to="none")
    assert np.asarray(table["mean"], float) == pytest.approx(q.s_mean.numpy(), rel=0.04)
    assert np.asarray(table["sd"], float) == pytest.approx(q.s_std.numpy(), rel=0.06)
    z, s = (torch.tensor(converted["posterior"][site].values[1, 7]) for site in "zs")
    by_hand = scipy.stats.norm.logpdf(x, vae.decode(z, s), 0.46).sum((1, 2, 3))
    assert converted["conditional_log_likelihood"]["x"].values[1, 7] == pytest.approx(by_hand, rel=1e-4)


def test_loo_refuses_where_it_would_give_a_plausible_wrong_number():
    data = random_data()
    converted = ea.to_arviz(ea.build("gamma-laplace", data, latents=4), data.test[:5], draws=50, refine=False)
    with pytest.raises(TypeError, match="log.likelihood"):
        az.loo(converted)


def test_arviz_plots(trained):
    converted = ea.to_arviz(trained.vae, trained.load_data().test[:3], 30)
    for plot in (
        lambda: az.plot_forest(converted, var_names=["s"]),
        lambda: (az.plot_ppc if IS_OLD else az.plot_ppc_dist)(converted),
    ):
        plot()
        assert any(axes.has_data() for axes in plt.gcf().axes)
        plt.close("all")


def test_convergence_sees_chains_that_disagree():
    chains = torch.randn(4, 500, 1, 2)
    chains[0, :, 0, 1] += 2
    r_hat, ess = convergence(chains)
    assert r_hat[0, 0] < 1.01 < 1.2 < r_hat[0, 1]
    assert ess[0, 1] < 50 < 1500 < ess[0, 0]
