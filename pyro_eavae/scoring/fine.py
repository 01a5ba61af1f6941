"""What is usual in the fine structure of in-domain images, and how far a new image departs from it."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from pyro_eavae.data.images import join_batches
from pyro_eavae.scoring.mixture import Mixture
from pyro_eavae.scoring.statistics import BATCH, full_batch
from pyro_eavae.scoring.texture import FineStructure, fine_structure

TEXTURE_COMPONENTS, WINDOW_COMPONENTS = (1, 2, 4, 8), (12,)
FIT_WINDOWS = 10_000
POOLED_SHARE = 0.2  # of a place's variance. A corner that was always blank would otherwise have none


class FineModel(NamedTuple):
    """One mixture describes whole textures and one windows. `usual` and `spread` are of each window's surprise."""

    grain: Tensor
    textures: Mixture
    windows: Mixture
    usual: Tensor
    spread: Tensor

    @classmethod
    def fit(cls, found: FineStructure, grain: float) -> Self:
        all_windows = found.windows.flatten(0, 2)
        sample = torch.randperm(len(all_windows), generator=torch.Generator().manual_seed(0))[:FIT_WINDOWS]
        windows = Mixture.fit(all_windows[sample], WINDOW_COMPONENTS)
        surprise = torch.cat([_smooth_surprise(windows, part) for part in found.windows.split(BATCH)])
        variance = surprise.var(0)
        spread = variance.lerp(variance.mean(), POOLED_SHARE).sqrt().clamp(min=1e-3)
        textures = Mixture.fit(found.texture, TEXTURE_COMPONENTS)
        return cls(torch.tensor(grain, dtype=torch.float64), textures, windows, surprise.mean(0), spread)

    def judge(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Images (N, C, H, W): each one's texture surprise (N,), and its windows' in sds (N, rows, columns)."""
        parts = ([result[: len(batch)] for result in self._judge(full_batch(batch))] for batch in x.split(BATCH))
        texture, windows = join_batches(parts)
        return texture, windows

    def _judge(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.compare(fine_structure(x, float(self.grain)))

    def compare(self, found: FineStructure) -> tuple[Tensor, Tensor]:
        """As `judge`, for images that are described already."""
        # Rounded to fp32, which hides the order in which the sums were taken.
        texture = self.textures.surprise(found.texture.double()).float()
        windows = torch.cat([_smooth_surprise(self.windows, part) for part in found.windows.split(BATCH)])
        return texture, (windows - self.usual) / self.spread


def describe(chunks: Iterable[Tensor], grain: float) -> FineStructure:
    """The fine structure of any number of images."""
    return FineStructure(*join_batches(fine_structure(x, grain) for chunk in chunks for x in chunk.split(BATCH)))


def _smooth_surprise(mixture: Mixture, windows: Tensor) -> Tensor:
    """The logarithm, averaged with the neighbours': an odd region then outweighs one very odd window."""
    surprise = mixture.excess(windows).log1p()
    framed = pad(surprise, (1, 1, 1, 1), mode="replicate")
    return avg_pool2d(avg_pool2d(framed, 2, stride=1), 2, stride=1)
