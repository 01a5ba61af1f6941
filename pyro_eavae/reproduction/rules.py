"""The rule that judges each claim, with the claim's place in the paper. Figures named `plain` are the twin's."""


def noise_variance_falls(blank: float, top: float, plain_blank: float, plain_top: float) -> bool:
    """Fig. 1c,d and S3c."""

    def falls_from_the_prior(blank: float, top: float) -> bool:
        return 0.8 <= blank <= 1.25 and top <= blank / 2

    return falls_from_the_prior(blank, top) and not falls_from_the_prior(plain_blank, plain_top)


def signal_mean_saturates(growth: float, plain_growth: float) -> bool:
    """Fig. 1c,d."""
    return growth <= 1.25 < plain_growth


def filters_are_edges(
    localisation: float, orientation: float, plain_localisation: float, plain_orientation: float
) -> bool:
    """Fig. 1f,g and S2."""
    return min(localisation, plain_localisation) >= 0.7 and min(orientation, plain_orientation) >= 0.6


def some_units_are_informative(share: float, plain_share: float) -> bool:
    """Fig. S2."""
    return 0.5 <= share <= 0.8 and 0.5 <= plain_share <= 0.8


def scale_follows_contrast(rank_correlation: float) -> bool:
    """Fig. 1h, 3b and S3d."""
    return rank_correlation >= 0.9


def scale_vanishes_in_noise(below_noise: float, above_noise: float) -> bool:
    """Fig. 1h."""
    return below_noise <= above_noise / 4


def average_digit_is_widest(share_wider: float, plain_share_wider: float) -> bool:
    """Fig. 2a."""
    return share_wider <= 0.03 and share_wider < plain_share_wider


def average_xray_is_wide(share_wider: float, plain_share_wider: float) -> bool:
    """Fig. 2a."""
    return share_wider <= 0.15 and share_wider < plain_share_wider


def width_peaks_between_classes(peaks: float, pairs: float, _central_peaks: float) -> bool:
    """Fig. 2b and S4."""
    return peaks * 45 >= 41 * pairs


def plain_width_seldom_peaks(plain_peaks: float, pairs: float) -> bool:
    """Fig. 2b and S4."""
    return plain_peaks < pairs / 2


def corruption_widens(blur: float, noise: float, plain_blur: float, plain_noise: float) -> bool:
    """Fig. 2c. Each figure is the factor by which the width grows."""
    return min(blur, noise) >= 2 and blur > plain_blur and noise > plain_noise


def other_domain_widens(auroc: float, plain_auroc: float) -> bool:
    """Fig. 2d and S5."""
    return auroc >= 0.85 and auroc > plain_auroc


def shuffling_leaves_one_mode(shuffled_spread: float, own_spread: float) -> bool:
    """Fig. S5."""
    return shuffled_spread <= own_spread / 2


def contrast_is_even_at_fixed_scale(variation: float, plain_variation: float) -> bool:
    """Fig. 3c."""
    return variation <= plain_variation / 2


def classifier_hesitates_between_classes(entropy: float, plain_entropy: float, t: float, p: float) -> bool:
    """Fig. 4."""
    return entropy > plain_entropy and t > 0 and p < 0.001


def classifier_hesitates_on_other_domain(entropy: float, plain_entropy: float) -> bool:
    """Fig. 4 and S6."""
    return entropy > plain_entropy


def bow_ties_are_weaker(gap: float, plain_gap: float) -> bool:
    """Fig. 5a,b."""
    return gap < plain_gap


def normalisation_is_stronger(median_weight: float, plain_median_weight: float, distance: float) -> bool:
    """Fig. 5c."""
    return median_weight > plain_median_weight and distance >= 0.3


def normalisation_index_falls(
    with_contrast: float, with_signal: float, plain_with_contrast: float, plain_with_signal: float
) -> bool:
    """Fig. 5d to f. Each figure is a rank correlation."""
    return max(with_contrast, with_signal) < -0.3 <= min(plain_with_contrast, plain_with_signal)
