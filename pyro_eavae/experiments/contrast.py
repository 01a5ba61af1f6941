"""Explaining away: what the posterior does as an observation fades. Experiments 1 and 3 of Catoni et al. (2024)."""

import torch

from pyro_eavae.batching import subsample
from pyro_eavae.devices import seeded
from pyro_eavae.distributions.summaries import prior_quantiles
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.results import Variables, bin_means, curve_of_means, equal_groups, labelled, rank_correlation

FIRST_LOOK = {"blank": 0.0, "faint": 0.35, "clear": 1.0}  # shares of the clear observation's contrast
CLEAR_QUANTILE, SHOWN_DRAWS = 0.9, 6
BINS = 20
NOISE_VARIANCE = "noise variance / prior variance"
GAMMA_PATCH_LIMIT = 2.0
FAINT = 1 / 3  # of the median contrast
FADINGS, FADED_IMAGES = (0, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 1), 100
INTERVALS, INTERVAL_DRAWS = 24, 1000  # few, since each may need refining


def first_look(evaluation: Evaluation) -> Variables:
    """One clear test observation, faded. Each draw of z is decoded at the clear one's s, or a small s would hide it."""
    clear = evaluation.batch[[int(evaluation.contrast.argsort()[int(CLEAR_QUANTILE * len(evaluation.x))])]]
    s = evaluation.guide(clear).s_mean
    rows, result = [], Variables(image=list(FIRST_LOOK))
    for name, share in FIRST_LOOK.items():
        faded = evaluation.faded(clear, share)
        q = evaluation.guide(faded)
        with seeded(0):
            draws = q.sample(SHOWN_DRAWS)["z"].reshape(SHOWN_DRAWS, 1, -1)
        decoded = (evaluation.vae.decode(z, s, covariates=clear.covariates) for z in draws)
        rows.append(torch.cat([faded.values, *decoded]))
        result[name] = labelled(evaluation.variance_share(q)[0], f"posterior variance / prior variance, {name}")
    label = f"the observation, then {SHOWN_DRAWS} draws of z, decoded"
    result["pictures"] = labelled(torch.stack(rows), label, "image", "draw")
    return result


def contrast_response(evaluation: Evaluation) -> Variables:
    """Signal mean, signal variance and noise variance of the informative units, by contrast."""
    vae, units = evaluation.vae, evaluation.informative
    mean = evaluation.q.z_mean[:, units]
    noise = evaluation.variance_share(evaluation.q)
    shown = torch.arange(len(mean))
    if vae.architecture.scale_guide == "gamma-fixed" and evaluation.data.like == "patches":  # as the paper does
        shown = shown[evaluation.contrast <= max(GAMMA_PATCH_LIMIT, float(evaluation.contrast.median()))]
    bins = tuple(shown[rows] for rows in equal_groups(evaluation.contrast[shown], min(BINS, len(shown) // 5)))
    by_bin = [mean[rows] for rows in bins]
    lengths = [means.norm(dim=1) for means in by_bin]
    deviations = [(means - means.mean(0)).square().mean(1) * len(means) / max(len(means) - 1, 1) for means in by_bin]
    signal, variance = ([sample.mean() for sample in samples] for samples in (lengths, deviations))
    top_noise = noise[equal_groups(evaluation.contrast, 10)[-1]].mean()
    result = {
        "contrast": labelled(bin_means(evaluation.contrast, bins), evaluation.contrast_label, "contrast"),
        **curve_of_means("noise_variance", NOISE_VARIANCE, "contrast", [noise[rows] for rows in bins]),
        **curve_of_means("signal_mean", "signal mean, ‖μ‖", "contrast", lengths),
        **curve_of_means("signal_variance", "signal variance", "contrast", deviations),
        "blank": labelled(evaluation.blank_variance, f"{NOISE_VARIANCE}, blank"),
        "top_tenth": labelled(top_noise, f"{NOISE_VARIANCE}, top tenth by contrast"),
        "mean_growth": labelled(signal[-1] / signal[0], "signal mean, last bin / first"),
        "variance_growth": labelled(variance[-1] / variance[0], "signal variance, last bin / first"),
        "late_growth": labelled(signal[-1] / signal[len(bins) * 3 // 4], "signal mean, last bin / upper quartile"),
    }
    # Ordinary pictures are all clear, so their own curve shows nothing of explaining away.
    if evaluation.contrast[bins[0]].mean() >= FAINT * evaluation.contrast.median():
        result["fading"] = labelled(FADINGS, "the test set, faded to this share of its contrast", "fading")
        variances = [evaluation.faded_variance(share, FADED_IMAGES) for share in FADINGS]
        result["faded_variance"] = labelled(variances, NOISE_VARIANCE, "fading")
    return result


def scale_response(evaluation: Evaluation) -> Variables:
    """The guide's s against contrast over the test set, and the default posterior of s for a few observations."""
    s, clear = evaluation.q.s_mean, evaluation.contrast > evaluation.noise_level
    correlation = rank_correlation(s[clear], evaluation.contrast[clear])
    tenths = equal_groups(evaluation.contrast, 10)
    rows = subsample(evaluation.contrast.argsort(), INTERVALS)
    few = evaluation.batch[rows]
    with seeded(0):
        q = evaluation.vae.posterior(few.values, mask=few.mask, covariates=few.covariates)
        low, high = q.sample(INTERVAL_DRAWS)["s"].flatten(1).quantile(torch.tensor([0.05, 0.95]), dim=0)
    return {
        "s_mean": labelled(q.s_mean, "posterior mean of s", "contrast"),
        "s_sd": labelled(q.s_std, "posterior sd of s", "contrast"),
        "s_low": labelled(low, "90% interval of s, from", "contrast"),
        "s_high": labelled(high, "90% interval of s, to", "contrast"),
        "rank_correlation": labelled(correlation, "rank correlation of s with contrast, above the noise level"),
        "growth": labelled(s[tenths[-1]].mean() / s[tenths[0]].mean(), "mean s, top tenth by contrast / bottom"),
        "s_below_noise": labelled(s[~clear].mean(), "mean s below the noise level"),
        "s_above_noise": labelled(s[clear].mean(), "mean s above the noise level"),
        "noise_level": labelled(evaluation.noise_level, "noise level σ"),
        "prior_median": labelled(prior_quantiles(evaluation.vae.queries.prior_of("s"), [0.5])[0], "prior median of s"),
        "contrast": labelled(evaluation.contrast[rows], evaluation.contrast_label, "contrast"),
    }
