"""Factor analysis of a table, with holes and with wild rows."""

import pytest
import torch
from sklearn.decomposition import FactorAnalysis

from pyro_eavae.training.factor_analysis import factor_analysis

NOISE = torch.linspace(0.3, 0.9, 12)


def table(count=1500):
    design = torch.cat([torch.ones(count, 1), torch.randn(count, 1)], 1)
    factors, coefficients = 0.6 * torch.randn(12, 2), 0.5 * torch.randn(2, 12)
    rest = torch.randn(count, 2) @ factors.T + NOISE * torch.randn(count, 12)
    return design @ coefficients + rest, design


def analysed(x, design, count=2, least=1e-3):
    found = factor_analysis(x, ~x.isnan(), design, count, torch.as_tensor(least).expand(12))
    factors = found.noise[:, None] * found.axes * found.sds
    return found, factors @ factors.T


@pytest.mark.parametrize(("flaw", "tolerance"), [("none", 0.03), ("holes", 0.1), ("wild", 0.04), ("wild design", 0.04)])
def test_factor_analysis_agrees_with_least_squares_and_scikit_learn_on_the_clean_table(flaw, tolerance):
    x, design = table()
    coefficients = torch.linalg.lstsq(design, x).solution
    theirs = FactorAnalysis(2, svd_method="lapack").fit((x - design @ coefficients).double())
    if flaw == "holes":
        x[torch.rand_like(x) < 0.25] = torch.nan
    x[:5, 3] += 1e4 * (flaw == "wild")
    design[0, 1] += 1e4 * (flaw == "wild design")
    found, shared = analysed(x, design)
    expected = torch.tensor(theirs.components_.T @ theirs.components_).float()
    assert found.noise.numpy() == pytest.approx(theirs.noise_variance_**0.5, rel=tolerance)
    assert (shared - expected).norm() < 2 * tolerance * expected.norm()
    torch.testing.assert_close(found.coefficients, coefficients, atol=tolerance, rtol=0)


def test_a_fifth_of_the_rows_may_be_far_off_on_one_side():
    x, design = table()
    clean, _ = analysed(x[300:], design[300:])
    x[:300] += 3 * (1 + torch.randn(300, 12))
    found, _ = analysed(x, design)
    assert (found.noise / clean.noise).mean().item() == pytest.approx(1, abs=0.04)
    torch.testing.assert_close(found.coefficients, clean.coefficients, atol=0.015, rtol=0)


@pytest.mark.parametrize("holes", [0, 0.5])
def test_a_weak_factor_is_not_credited_with_the_noise(holes):
    factor = torch.full((12, 1), 1.5 / 12**0.5)
    x = torch.randn(3000, 1) @ factor.T + torch.randn(3000, 12)
    found, _ = analysed(x.where(torch.rand_like(x) >= holes, torch.nan), torch.ones(3000, 1), count=1)
    assert found.sds.item() == pytest.approx(1.5, rel=0.08)


def test_spare_factors_stay_faint_and_the_noise_keeps_to_its_floor():
    x, design = table(400)
    x[:, 0] = 0
    found, _ = analysed(x, design, count=20, least=0.2)
    assert found.sds.shape == (12,) and (found.sds[:3] > 0).all() and (found.sds[:3] < 0.5).all()
    assert found.noise[0] == pytest.approx(0.2) and found.noise[6:].min() > 0.4
