"""Other domains to show a model. Only sets that are on this machine are used: an analysis downloads nothing."""

from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path

from torch import Tensor

from pyro_eavae.batching import subsample
from pyro_eavae.data.dataset import Data, Source
from pyro_eavae.data.datasets.labelled import IDX_FILES
from pyro_eavae.data.datasets.natural import scene_files
from pyro_eavae.data.preparation import Preparation, across_domains
from pyro_eavae.data.scenes import LARGEST_SIZE
from pyro_eavae.data.sources import PATCH_SETS, data_root, load_source

XRAYS, NATURAL = "x-rays", "natural patches"
IMAGES = 2000


def foreign_sources(data: Data, root: str, substitutes: Mapping[str, str]) -> dict[str, Source | None]:
    """The paper's domains other than the data's own, with None for those that are absent."""

    def has_idx(folder: str) -> bool:
        return all(Path(root, folder, "raw", name).is_file() for name in IDX_FILES)

    named = partial(Source, root=data_root(root))
    xrays = substitutes.get("chestmnist")
    has_xrays = xrays or Path(root, "chestmnist.npz").is_file()
    scenes = "vanhateren" if scene_files(Path(root, "vanhateren")) else "photos"
    side = min(max(data.shape[-1], 8), LARGEST_SIZE)
    sources = {
        "mnist": named(name="mnist") if has_idx("MNIST") else None,
        "fashionmnist": named(name="fashionmnist") if has_idx("FashionMNIST") else None,
        XRAYS: named(name="chestmnist", substitute=xrays) if has_xrays else None,
        NATURAL: named(name=scenes, size=side, patch_count=10 * IMAGES),
    }
    name = data.source.name if data.source else ""
    if name.endswith("chestmnist") or (xrays and Path(name) == Path(xrays).absolute()):
        name = XRAYS
    trained_on = NATURAL if name in PATCH_SETS else name.removeprefix("c")
    return {domain: source for domain, source in sources.items() if domain != trained_on}


def foreign_images(data: Data, sources: Mapping[str, Source | None]) -> dict[str, Tensor]:
    """Test images of each present domain, as input for a model of `data`."""
    present = {domain: _test_images(source) for domain, source in sources.items() if source}
    return {domain: across_domains(x, origin, data.preparation, data.shape) for domain, (x, origin) in present.items()}


@lru_cache(maxsize=8)
def _test_images(source: Source) -> tuple[Tensor, Preparation]:
    data = load_source(source)
    return subsample(data.test, IMAGES), data.preparation
