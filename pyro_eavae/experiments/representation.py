"""What the units of z stand for. Experiments 2 and 8 of Catoni et al. (2024)."""

import math

import torch
from torch import Tensor

from pyro_eavae.batching import contrast, subsample, subsample_rows
from pyro_eavae.distributions.summaries import prior_quantiles
from pyro_eavae.experiments.evaluation import Evaluation
from pyro_eavae.results import Variables, labelled

SHOWN_IMAGES, SHOWN_VECTORS, RECONSTRUCTED = 64, 16, 2000
MAP_SIDE, MAP_REACH = 21, 2.0  # points, and prior sds
PLANES = ((0, 1), (0, 2), (1, 2))


def filters(evaluation: Evaluation) -> Variables:
    """Reconstructions, receptive fields and the informative units; for a linear decoder, its columns too."""
    units, shape = evaluation.informative, evaluation.data.shape
    shown = subsample(units, SHOWN_VECTORS if evaluation.is_vectors else SHOWN_IMAGES)
    examples = evaluation.batch[evaluation.contrast.argsort()[subsample_rows(len(evaluation.x), 10)[-8:]]]
    pairs = torch.stack([examples.values, evaluation.reconstruct(examples)])
    some = evaluation.some(RECONSTRUCTED)
    mean = some.values.nanmean(0 if evaluation.is_vectors else None)
    error, variance = (
        ((guess - some.values) / evaluation.unit).square().nanmean() for guess in (evaluation.reconstruct(some), mean)
    )
    result: Variables = {
        "version": ["observed", "reconstructed"],
        "reconstructions": labelled(pairs, "the test set, by rising contrast", "version", "example"),
        "explained": labelled(1 - error / variance, "share of the variance that is reconstructed"),
        "unit_effect": labelled(evaluation.unit_effects, "change in reconstructions without the unit", "unit"),
        "threshold": labelled(evaluation.threshold, "least change of an informative unit"),
        "informative_units": labelled(len(units), "informative units"),
        "units": labelled(evaluation.vae.architecture.units, "units of z"),
        "informative_share": labelled(len(units) / evaluation.vae.architecture.units, "share that is informative"),
    }
    if len(units):
        mean = evaluation.q.z_mean[:, shown]
        # Centred, or on images with a common background every field would show that background.
        fields = (mean - mean.mean(0)).T @ (evaluation.x / evaluation.unit).flatten(1) / len(mean)
        result["receptive_fields"] = labelled(fields.unflatten(1, shape), "receptive fields", "shown")
    if len(units) and evaluation.filters is not None:
        columns = evaluation.filters.unflatten(1, shape)
        result["columns"] = labelled(columns[shown], "decoder columns", "shown")
        if not evaluation.is_vectors:
            result["localisation"] = labelled(localisation(columns[units]).median(), "localisation of the filters")
            result["orientation"] = labelled(orientation(columns[units]).median(), "orientation of the filters")
    return result


def localisation(columns: Tensor) -> Tensor:
    """The share of each filter's energy in its strongest tenth of pixels, for (N, C, H, W)."""
    energy = columns.square().sum(1).flatten(1)
    return energy.topk(max(1, round(energy.shape[1] / 10)), dim=1).values.sum(1) / energy.sum(1)


def orientation(columns: Tensor) -> Tensor:
    """|Σ P exp(2iθ)| / Σ P over each filter's power spectrum: 1 for a grating, and near 0 for a dot."""
    power = torch.fft.fft2(columns).abs().square().sum(1)
    vertical, horizontal = (torch.fft.fftfreq(side) for side in power.shape[1:])
    direction = torch.exp(2j * torch.atan2(vertical[:, None], horizontal))
    direction[0, 0] = 0  # the mean has no angle
    return (power * direction).sum((1, 2)).abs() / power.sum((1, 2))


def latent_maps(evaluation: Evaluation) -> Variables:
    """Contrast of decoded images on the three central planes. Coordinates are in prior sds; s goes by quantile."""
    vae, scale = evaluation.vae, evaluation.vae.scale
    axis = torch.linspace(-MAP_REACH, MAP_REACH, MAP_SIDE)

    def contrast_at(points: Tensor) -> Tensor:
        z = points[..., : vae.architecture.units] * evaluation.prior_sd
        if not scale.count:
            return contrast(vae.decode(z))
        s = prior_quantiles(vae.queries.prior_of("s"), torch.special.ndtr(points[..., 2]).flatten().tolist())
        return contrast(vae.decode(z, torch.tensor(s).reshape(points.shape[:-1])))

    planes = torch.zeros(len(PLANES), MAP_SIDE, MAP_SIDE, 3)
    for plane, (across, up) in zip(planes, PLANES):
        plane[..., across], plane[..., up] = axis, axis[:, None]
    maps = contrast_at(planes)
    variation = maps.std((1, 2)) / maps.mean((1, 2))
    names = [*(f"z{number}" for number in range(1, vae.architecture.units + 1)), "s"]
    evenest = variation[0] if scale.count else variation.min()
    result: Variables = {
        "maps": labelled(maps, "decoded contrast", "plane", "up", "across"),
        "evenest": labelled(evenest, "sd / mean of contrast at fixed s (plain VAE: on its evenest plane)"),
        "plane": [f"{names[across]}, {names[up]}" for across, up in PLANES],
        "up": labelled(axis, "second latent (prior sds)", "up"),
        "across": labelled(axis, "first latent (prior sds)", "across"),
    }
    if not scale.count:
        latitude = torch.linspace(-math.pi / 2, math.pi / 2, MAP_SIDE)
        longitude = torch.linspace(-math.pi, math.pi, 2 * MAP_SIDE)
        ring, height = latitude.cos()[:, None], latitude.sin()[:, None].expand(-1, 2 * MAP_SIDE)
        sphere = MAP_REACH * torch.stack([ring * longitude.cos(), ring * longitude.sin(), height], -1)
        result["sphere"] = labelled(contrast_at(sphere), "contrast on the 2-sd sphere", "latitude", "longitude")
        result["latitude"] = labelled(latitude.rad2deg(), "latitude (degrees)", "latitude")
        result["longitude"] = labelled(longitude.rad2deg(), "longitude (degrees)", "longitude")
    return result
