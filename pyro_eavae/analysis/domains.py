"""Experiment 7: is the posterior wide for images of another kind?"""

import numpy as np
import torch
import xarray as xr
from sklearn.metrics import roc_auc_score
from torch import Tensor

from pyro_eavae.analysis.arrays import IMAGE, labelled
from pyro_eavae.analysis.inference_data import summarise
from pyro_eavae.analysis.modality import second_mode
from pyro_eavae.analysis.probe import Probe
from pyro_eavae.data.corruptions import shuffle_pixels
from pyro_eavae.data.images import spread

OWN, SHUFFLED = "test set", "shuffled"
IMAGES, RECONSTRUCTED, SUMMARISED = 2000, 200, 40


def foreign_domains(probe: Probe) -> xr.Dataset:
    """Widths, with their AUROC against the test set's; ArviZ's summary, averaged over 40 images of each domain."""
    own = spread(probe.x, IMAGES)
    domains = {OWN: own, SHUFFLED: shuffle_pixels(own), **probe.foreign()}
    posteriors = [probe.vae.posterior(spread(x, IMAGES)) for x in domains.values()]
    widths = [q.width for q in posteriors]
    drawn = torch.stack([sharpness(probe.vae.reconstruct(spread(x, RECONSTRUCTED))) for x in domains.values()])
    padded = torch.nn.utils.rnn.pad_sequence(widths, batch_first=True, padding_value=torch.nan)
    summaries = [summarise(probe.vae, spread(x, SUMMARISED)).mean("image", keep_attrs=True) for x in domains.values()]
    examples = torch.cat([x[:1] for x in domains.values()])
    pairs = torch.stack([examples, probe.vae.reconstruct(examples)], 1)
    quartiles = np.nanquantile(padded, [0.25, 0.75], axis=1)
    return (
        xr.concat(summaries, "domain")
        .assign(
            auroc=labelled([np.nan, *(auroc(widths[0], width) for width in widths[1:])], "AUROC of width", "domain"),
            width_spread=labelled(quartiles[1] - quartiles[0], "interquartile range of width", "domain"),
            relative_width=labelled([w.mean() / probe.prior_sd for w in widths], "mean width / the prior's", "domain"),
            second_mode=labelled([second_mode(w.numpy()) for w in widths], "second mode (standard errors)", "domain"),
            scale=labelled([q.scale.mean() for q in posteriors], "mean s, over all images", "domain"),
            sharpness=labelled(drawn / drawn[0], "sharpness of reconstructions / the test set's", "domain"),
            widths=labelled(padded, "width", "domain", "sample"),
            examples=labelled(pairs, "an image and its reconstruction", "domain", "version", *IMAGE),
            prior_sd=labelled(probe.prior_sd, "prior sd"),
            lowest_auroc=labelled(min(auroc(widths[0], width) for width in widths[1:]), "lowest AUROC of width"),
        )
        .assign_coords(domain=list(domains))
    )


def sharpness(x: Tensor) -> Tensor:
    """The root mean square of the steps between neighbouring pixels."""
    return torch.cat([x.diff(dim=axis).flatten() for axis in (-1, -2)]).square().mean().sqrt()


def auroc(inliers: Tensor, outliers: Tensor) -> float:
    """The chance that an outlier has the higher value."""
    return float(roc_auc_score([0] * len(inliers) + [1] * len(outliers), torch.cat([inliers, outliers])))
