"""Prior and posterior predictive checks: do the model's images have the statistics of real ones?"""

import torch
import xarray as xr
from torch import Tensor

from pyro_eavae.analysis.arrays import IMAGE, labelled
from pyro_eavae.chunks import chunk_size
from pyro_eavae.data.images import contrast, spread
from pyro_eavae.models.draws import guide_draws, look_alikes, replicate
from pyro_eavae.models.program import Program
from pyro_eavae.models.vae import EAVAE

SHOWN = 8


def set_statistics(x: Tensor, residual: Tensor | None = None) -> dict[str, Tensor]:
    """Statistics of whole sets of images (..., N, C, H, W)."""
    contrasts = contrast(x)
    standard = (x - x.mean((-3, -2, -1), keepdim=True)) / contrasts[..., None, None, None].clamp(min=1e-8)
    # Two fixed filters, the same for every model: the differences across and down, half an image apart.
    across, down = x.diff(dim=-1)[..., 1:, :], x.diff(dim=-2)[..., 1:].roll(x.shape[-1] // 2, -1)
    first, second = (response.square().flatten(-4) for response in (across, down))
    first, second = first - first.mean(-1, keepdim=True), second - second.mean(-1, keepdim=True)
    statistics = {
        "mean contrast": contrasts.mean(-1),
        "spread of contrast": contrasts.std(-1),
        "low contrast (5th percentile)": contrasts.quantile(0.05, dim=-1),
        "pixel kurtosis": standard.pow(4).mean((-4, -3, -2, -1)),
        "correlation of squared filter responses": torch.cosine_similarity(first, second, -1),
    }
    if residual is not None:
        statistics["residual size"] = residual.square().mean((-4, -3, -2, -1)).sqrt()
    return statistics


def predictive_check(vae: EAVAE, x: Tensor, replicates: int, from_posterior: bool) -> xr.Dataset:
    """Each statistic of the images (N, C, H, W) beside its replicates, with the chance of one at least as high."""
    has_residual = from_posterior and vae.pixels.measure != "pseudo-likelihood"  # replicated means have none
    observed_parts: list[Tensor] = []
    replicated_parts: list[Tensor] = []
    program = Program(vae, x)
    for chunk in torch.arange(replicates).split(chunk_size(x.numel())):
        made = replicate(program, len(chunk), guide_draws(program, len(chunk)) if from_posterior else None)
        images, mean = look_alikes(program, made), made.means if has_residual else None
        for parts, pixels in ((observed_parts, x.expand_as(images)), (replicated_parts, images)):
            statistics = set_statistics(pixels, None if mean is None else pixels - mean)
            parts.append(torch.stack(list(statistics.values()), 1))
    observed, replicated = torch.cat(observed_parts), torch.cat(replicated_parts)
    low, high = replicated.quantile(torch.tensor([0.05, 0.95]), dim=0)
    shown = spread(contrast(x).argsort(), SHOWN)
    versions = ["observed", *(f"replicate {number + 1}" for number in range(len(images[:3])))]
    return xr.Dataset(
        {
            "observed": labelled(observed.mean(0), "observed", "statistic"),
            "replicated": labelled(replicated.mean(0), "replicated", "statistic"),
            "low": labelled(low, "5%", "statistic"),
            "high": labelled(high, "95%", "statistic"),
            "tail": labelled((replicated >= observed).double().mean(0), "P(replicated ≥ observed)", "statistic"),
            "contrasts": labelled(contrast(torch.stack([x, images[0]])), "contrast (pixel sd)", "source", "image"),
            "pictures": labelled(torch.cat([x[None], images[:3]])[:, shown], "images", "version", "example", *IMAGE),
            "observed_spread": labelled(observed[:, 1].mean(), "observed sd of contrast"),
            "replicated_spread": labelled(replicated[:, 1].mean(), "replicated sd of contrast"),
            "observed_floor": labelled(observed[:, 2].mean(), "observed 5th percentile of contrast"),
            "replicated_floor": labelled(replicated[:, 2].mean(), "replicated 5th percentile of contrast"),
        },
        {"statistic": list(statistics), "source": ["observed", "replicated"], "version": versions},
    )
