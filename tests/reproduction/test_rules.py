import inspect

import numpy as np
import pytest
import xarray as xr

from pyro_eavae.report.page import Report
from pyro_eavae.report.section import Section
from pyro_eavae.reproduction import rules
from pyro_eavae.reproduction.claims import CLAIMS, FIGURE, judge
from pyro_eavae.results import LEAST_P_VALUE

HOLDS, SMALL, UNCLEAR, FAILS, UNTESTED, NOT_RUN = rules.Verdict

# Each rule's figures, by the verdict that they must get. The first are the paper's own, where it has any.
CASES = {
    rules.signal_grows: {HOLDS: [(5, 9, 5, 9)], SMALL: [(5, 9, 1.1, 9)], FAILS: [(5, 0.9, 5, 9), (5, 9, 5, 1)]},
    rules.noise_variance_falls: {HOLDS: [(1.09, 0.12)], SMALL: [(1, 0.5)], FAILS: [(0.17, 0.01), (1, 1), (2, 0.1)]},
    rules.plain_noise_variance_stays: {HOLDS: [(0.17, 0.24)], FAILS: [(1, 1.1), (0.3, 0.1)]},
    rules.signal_mean_saturates: {HOLDS: [(1, 3)], UNCLEAR: [(1.3, 1.35)], FAILS: [(1.68, 3), (0.5, 1)]},
    rules.both_reconstruct: {HOLDS: [(0.9, 0.85)], FAILS: [(0, 0), (0.6, 0.9)]},
    rules.filters_are_edges: {HOLDS: [(0.8, 0.7, 0.8, 0.7)], FAILS: [(0.8, 0.7, 0.45, 0.7), (0.8, 0.1, 0.8, 0.7)]},
    rules.some_units_are_informative: {HOLDS: [(0.61, 0.64)], FAILS: [(1, 0.64), (0.61, 0.1)]},
    rules.scale_follows_contrast: {HOLDS: [(0.98, 10)], SMALL: [(0.98, 1.01)], FAILS: [(0.5, 10)]},
    rules.scale_vanishes_in_noise: {HOLDS: [(0.05, 1)], FAILS: [(0.5, 1)]},
    rules.average_digit_stands_out: {
        HOLDS: [(1e-4, 0.49)],
        SMALL: [(0.01, 0.2)],
        UNCLEAR: [(0, 0.01)],
        FAILS: [(0.2, 0.9)],
    },
    rules.average_digit_is_wider_than_the_twins: {HOLDS: [(0.36, 0.17)], SMALL: [(0.2, 0.17)], FAILS: [(0.1, 0.17)]},
    rules.average_xray_stands_out: {HOLDS: [(0.12, 0.33)], UNCLEAR: [(0.12, 0.15)], FAILS: [(0.5, 0.9), (0.2, 0)]},
    rules.width_peaks_between_classes: {HOLDS: [(44, 45, 42)], FAILS: [(14, 45, 10)]},
    rules.plain_width_seldom_peaks: {
        HOLDS: [(14, 45, 44)],
        SMALL: [(25, 45, 44)],
        UNCLEAR: [(40, 45, 44)],
        FAILS: [(44, 45, 14)],
    },
    rules.corruption_widens: {HOLDS: [(3, 1)], SMALL: [(1.2, 1)], FAILS: [(0.9, 0.5), (3, 2)]},
    rules.other_domain_widens: {
        HOLDS: [(0.6, 0.99, 0.2, 0.5)],
        UNCLEAR: [(0.6, 0.99, 0.58, 0.99)],
        FAILS: [(0.6, 0.5, 0.2, 0.5), (0.3, 0.99, 0.6, 1)],
    },
    rules.other_domains_lower_the_scale: {HOLDS: [(0.3, 1)], SMALL: [(0.9, 1)], FAILS: [(1.1, 1)]},
    rules.other_domains_are_drawn_blurred: {HOLDS: [(0.3, 1)], UNCLEAR: [(0.95, 1)], FAILS: [(1, 0.5)]},
    rules.width_stays_far_from_the_prior: {HOLDS: [(0.1, 0.1)], FAILS: [(0.9, 0.1), (0.1, 0.9)]},
    rules.two_modes_become_one: {HOLDS: [(8, 0.5)], FAILS: [(0.5, 0), (8, 5)]},
    rules.contrast_is_even_at_fixed_scale: {HOLDS: [(0.1, 0.4)], UNCLEAR: [(0.1, 0.1)], FAILS: [(0.5, 1)]},
    rules.classifier_hesitates_between_classes: {
        HOLDS: [(1.12, 0.73, 30, 1e-15)],
        UNCLEAR: [(1.25, 1.24, 30, 1e-15), (1.12, 0.73, 1, 0.3), (1.12, 0.73, -30, 1e-15)],
        FAILS: [(0.73, 1.12, -30, 1e-15)],
    },
    rules.classifier_hesitates_on_xrays: {HOLDS: [(1.79, 0.6)], SMALL: [(1.37, 1.18)], FAILS: [(0.6, 1)]},
    rules.classifier_hesitates_on_shuffled_digits: {HOLDS: [(1.23, 0.56)], UNCLEAR: [(1, 0.95)], FAILS: [(0.5, 1)]},
    rules.bow_ties_are_weaker: {HOLDS: [(0.2, 0.5)], SMALL: [(0.4, 0.5)], FAILS: [(0.6, 0.5), (-0.2, 0.5)]},
    rules.normalisation_is_stronger: {HOLDS: [(1, 0.1, 0.598)], SMALL: [(1, 0.1, 0.2)], FAILS: [(0.1, 1, 0.598)]},
    rules.normalisation_index_falls: {
        HOLDS: [(0.8, 0.4, -0.9, 0.5, 0.8, 0.9)],
        SMALL: [(0.56, 0.51, -0.67, 0.5, 0.8, 0.9)],
        FAILS: [(0.8, 0.4, -0.9, 0.8, 0.4, -0.9), (0.8, 0.4, 0, 0.5, 0.8, 0.9)],
    },
}


@pytest.mark.parametrize(
    "rule", dict.fromkeys(claim.rule for claim in CLAIMS if claim.rule), ids=lambda rule: rule.__name__
)
def test_every_rule_can_hold_and_can_fail(rule):
    assert CASES[rule].keys() >= {HOLDS, FAILS}
    for verdict, cases in CASES[rule].items():
        assert [rule(*figures) for figures in cases] == [verdict] * len(cases)


def test_every_claim_has_a_place_and_shows_all_that_its_rule_reads():
    assert sum(not claim.is_extra for claim in CLAIMS) == 46
    for claim in CLAIMS:
        assert claim.is_extra or (claim.place and claim.rule)
        assert not claim.rule or len(FIGURE.findall(claim.ours)) == len(inspect.signature(claim.rule).parameters)


def verdict_on(shares, untrained=(0.5, 0.5)):
    """Of the claim on the average digit, from the EA-VAE's and the twin's share in each seed. None has collapsed."""
    labels = ("lognormal-normal", "vae-normal")

    def results(pair):
        return {label: xr.Dataset({"share_wider": share}) for label, share in zip(labels, pair) if share is not None}

    def report(pair):
        collapsed = [label for label, share in zip(labels, pair) if share is None]
        facts = {"experiments": ["average"], "collapsed": collapsed}
        return Report("", [], [Section("average", "", results(pair))], facts=facts)

    def control(_study, label, _experiment):
        return results(untrained).get(label, xr.Dataset())

    claim = next(claim for claim in CLAIMS if claim.rule is rules.average_digit_stands_out)
    return judge(claim, {"mnist": list(map(report, shares))}, "quick", control)["verdict"]


GOOD, WEAK, BAD = (0.0, 0.5), (0.0, 0.1), (0.5, 0.0)


@pytest.mark.parametrize(
    ("shares", "verdict"),
    [
        ([GOOD, WEAK, GOOD], HOLDS),
        ([GOOD, WEAK, WEAK], SMALL),
        ([GOOD, BAD, GOOD], UNCLEAR),
        ([BAD, BAD], FAILS),
        ([(None, 0.5)], FAILS),
        ([GOOD, (None, 0.5), GOOD], UNCLEAR),
        ([(0.0, float("nan"))], UNCLEAR),
        ([], NOT_RUN),
    ],
)
def test_seeds_must_agree(shares, verdict):
    assert verdict_on(shares) == verdict


def test_what_an_untrained_model_meets_is_not_tested():
    assert verdict_on([GOOD], untrained=GOOD) == verdict_on([GOOD], untrained=WEAK) == UNTESTED
    assert verdict_on([GOOD], untrained=(None, None)) == HOLDS
    assert verdict_on([BAD], untrained=GOOD) == FAILS


def test_a_p_value_too_small_for_floating_point_is_not_zero():
    scaled, plain = (
        xr.Dataset({"mid_blend": mean, "summed_entropy": ("blend", np.random.default_rng(mean).normal(mean, 1, 2000))})
        for mean in (9, 1)
    )
    claim = next(claim for claim in CLAIMS if claim.rule is rules.classifier_hesitates_between_classes)
    assert claim.figures(scaled, plain)[-1] == LEAST_P_VALUE
