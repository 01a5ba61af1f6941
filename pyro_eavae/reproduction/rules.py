"""The rules that judge the claims. Figures named `plain` are the twin's.

A threshold comes from the paper's own figure where it has one: an effect of half its size holds. Where the paper has
only a plot, a change by a factor of `LARGE` holds. A difference between two models must also pass the seeds' noise.
"""

from enum import StrEnum


class Verdict(StrEnum):
    """The first four are a rule's answers, from the best to the worst."""

    HOLDS = "holds"
    SMALL = "small effect"
    UNCLEAR = "cannot tell"
    FAILS = "does not hold"
    UNTESTED = "not tested"
    NOT_RUN = "not run"


LARGE = 4 / 3
NOISE_OF_A_RATIO, NOISE_OF_A_SHARE, NOISE_OF_ENTROPY, NOISE_OF_PEAKS = 1.1, 0.05, 0.1, 7 / 45
SIGNIFICANT = 0.05
SECOND_MODE = 3  # standard errors


def _if(condition: bool) -> Verdict:
    return Verdict.HOLDS if condition else Verdict.FAILS


def _all(*verdicts: Verdict) -> Verdict:
    return max(verdicts, key=list(Verdict).index)


def _gap(gap: float, *, noise: float, papers: float) -> Verdict:
    """A difference between the two models."""
    if abs(gap) <= noise:
        return Verdict.UNCLEAR
    return Verdict.SMALL if 0 < gap < papers / 2 else _if(gap > 0)


def _exceeds(larger: float, smaller: float) -> Verdict:
    """A ratio of positive figures between the two models."""
    if smaller / NOISE_OF_A_RATIO <= larger <= smaller * NOISE_OF_A_RATIO:
        return Verdict.UNCLEAR
    return _grows(smaller, larger)


def _grows(start: float, end: float, factor: float = LARGE) -> Verdict:
    """A change within one model, which no seed separates."""
    return Verdict.SMALL if start < end < factor * start else _if(end > start)


def signal_grows(mean: float, variance: float, plain_mean: float, plain_variance: float) -> Verdict:
    """Signal mean and variance each grow by ×4/3 from the faintest bin to the clearest, in both models."""
    return _all(*(_grows(1, growth) for growth in (mean, variance, plain_mean, plain_variance)))


def noise_variance_falls(blank: float, top: float) -> Verdict:
    """It starts at 0.8 to 1.25 of the prior's, and falls by half the paper's factor of 9."""
    return _all(_if(0.8 <= blank <= 1.25), _grows(top, blank, 1.09 / 0.12 / 2))


def plain_noise_variance_stays(plain_blank: float, plain_top: float) -> Verdict:
    """It starts at under twice the paper's 0.17 of the prior's, and does not fall."""
    return _if(plain_blank <= 2 * 0.17 and plain_top >= plain_blank)


def signal_mean_saturates(growth: float, plain_growth: float) -> Verdict:
    """It grows by less than ×4/3, and the twin's growth is 4/3 of that."""
    return _all(_if(growth < LARGE < plain_growth), _exceeds(plain_growth, growth))


def both_reconstruct(explained: float, plain_explained: float) -> Verdict:
    """Both explain over half of the pixels' variance, and are within 0.1 of each other."""
    return _if(min(explained, plain_explained) > 0.5 and abs(explained - plain_explained) <= 0.1)


def filters_are_edges(
    localisation: float, orientation: float, plain_localisation: float, plain_orientation: float
) -> Verdict:
    """Localisation is at least 0.7 and orientation 0.6, in both models."""
    return _if(min(localisation, plain_localisation) >= 0.7 and min(orientation, plain_orientation) >= 0.6)


def some_units_are_informative(share: float, plain_share: float) -> Verdict:
    """More than half are, and the rest are at least half the paper's share of 0.39, in both models."""
    return _if(all(0.5 < each <= 1 - 0.39 / 2 for each in (share, plain_share)))


def scale_follows_contrast(rank_correlation: float, growth: float) -> Verdict:
    """The rank correlation is at least 0.9, and s grows by ×4/3."""
    return _all(_if(rank_correlation >= 0.9), _grows(1, growth))


def scale_vanishes_in_noise(below_noise: float, above_noise: float) -> Verdict:
    """Below σ, s is at most a quarter of what it is above."""
    return _if(below_noise <= above_noise / 4)


def average_digit_stands_out(share_wider: float, plain_share_wider: float) -> Verdict:
    """At most 0.05 are wider, and the twin's share is larger by half the paper's gap of 0.49."""
    gap = _gap(plain_share_wider - share_wider, noise=NOISE_OF_A_SHARE, papers=0.49)
    return _all(_if(share_wider <= SIGNIFICANT), gap)


def average_digit_is_wider_than_the_twins(width: float, plain_width: float) -> Verdict:
    """It is wider by half the paper's gap of 0.19."""
    return _gap(width - plain_width, noise=(NOISE_OF_A_RATIO - 1) * plain_width, papers=0.36 - 0.17)


def average_xray_stands_out(share_wider: float, plain_share_wider: float) -> Verdict:
    """At most twice the paper's 0.12 are wider, and the twin's share is larger by half the paper's gap of 0.21."""
    gap = _gap(plain_share_wider - share_wider, noise=NOISE_OF_A_SHARE, papers=0.33 - 0.12)
    return _all(_if(share_wider <= 2 * 0.12), gap)


def width_peaks_between_classes(peaks: float, pairs: float, _central_peaks: float) -> Verdict:
    """Nine pairs in ten have a peak."""
    return _if(peaks >= 0.9 * pairs)


def plain_width_seldom_peaks(plain_peaks: float, pairs: float, peaks: float) -> Verdict:
    """The twin has a peak for under half of the pairs, and for fewer than the EA-VAE. Over half is a small effect."""
    fewer = _gap((peaks - plain_peaks) / pairs, noise=NOISE_OF_PEAKS, papers=(44 - 14) / 45)
    return _all(fewer, Verdict.HOLDS if plain_peaks < pairs / 2 else Verdict.SMALL)


def corruption_widens(growth: float, plain_growth: float) -> Verdict:
    """Width grows by ×4/3, and by 4/3 of the twin's growth, which is itself under ×4/3."""
    return _all(_grows(1, growth), _exceeds(growth, plain_growth), _if(plain_growth < LARGE))


def other_domain_widens(width: float, auroc: float, plain_width: float, _plain_auroc: float) -> Verdict:
    """The AUROC is at least 0.85, and the width is 4/3 of the twin's."""
    return _all(_if(auroc >= 0.85), _exceeds(width, plain_width))


def other_domains_lower_the_scale(highest_foreign: float, of_test_set: float) -> Verdict:
    """On every other domain, s is at most 3/4 of its own domain's."""
    return _grows(highest_foreign, of_test_set)


def other_domains_are_drawn_blurred(sharpness: float, plain_sharpness: float) -> Verdict:
    """Where the two are closest, the twin's reconstructions are 4/3 as sharp."""
    return _exceeds(plain_sharpness, sharpness)


def width_stays_far_from_the_prior(width: float, plain_width: float) -> Verdict:
    """Both widths are under half of the prior's."""
    return _if(max(width, plain_width) < 0.5)


def two_modes_become_one(dip: float, deepest_foreign_dip: float) -> Verdict:
    """A second mode stands 3 standard errors above its valley on patches, and on no other domain."""
    return _if(deepest_foreign_dip <= SECOND_MODE < dip)


def contrast_is_even_at_fixed_scale(variation: float, plain_variation: float) -> Verdict:
    """It varies by under a quarter of its mean, and the twin's by 4/3 of that."""
    return _all(_if(variation < 0.25), _exceeds(plain_variation, variation))


def classifier_hesitates_between_classes(entropy: float, plain_entropy: float, t: float, p: float) -> Verdict:
    """Entropy is higher by half the paper's gap of 0.39 nats, and the paired test agrees at p < 0.001."""
    gap = _gap(entropy - plain_entropy, noise=NOISE_OF_ENTROPY, papers=1.12 - 0.73)
    return _all(gap, Verdict.HOLDS if t > 0 and p < 0.001 else Verdict.UNCLEAR)


def classifier_hesitates_on_xrays(entropy: float, plain_entropy: float) -> Verdict:
    """Entropy is higher by half the paper's gap of 1.19 nats."""
    return _gap(entropy - plain_entropy, noise=NOISE_OF_ENTROPY, papers=1.79 - 0.60)


def classifier_hesitates_on_shuffled_digits(entropy: float, plain_entropy: float) -> Verdict:
    """Entropy is higher by half the paper's gap of 0.67 nats."""
    return _gap(entropy - plain_entropy, noise=NOISE_OF_ENTROPY, papers=1.23 - 0.56)


def bow_ties_are_weaker(gap: float, plain_gap: float) -> Verdict:
    """Both have a gap, and the twin's is 4/3 as large."""
    return _all(_if(gap > 0), _exceeds(plain_gap, gap))


def normalisation_is_stronger(median_weight: float, plain_median_weight: float, distance: float) -> Verdict:
    """The median is 4/3 of the twin's, and the distance is half the paper's."""
    return _all(_exceeds(median_weight, plain_median_weight), _gap(distance, noise=0.153, papers=0.598))


def normalisation_index_falls(
    start: float, end: float, correlation: float, _plain_start: float, _plain_end: float, plain_correlation: float
) -> Verdict:
    """The rank correlation is below −0.3, and the twin's is not. The index falls to 3/4 of its start."""
    return _all(_if(correlation < -0.3 <= plain_correlation), _grows(end, start))
