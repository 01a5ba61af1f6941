"""Other domains to show a model. Only sets that are on this machine are used: an analysis downloads nothing."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from torch import Tensor

from pyro_eavae.data.dataset import Data, Source
from pyro_eavae.data.images import spread
from pyro_eavae.data.labelled import IDX_FILES
from pyro_eavae.data.natural import scene_files
from pyro_eavae.data.patches import LARGEST_SIZE
from pyro_eavae.data.preparation import Preparation, across_domains
from pyro_eavae.data.sources import describe_source, load_source

XRAYS, NATURAL = "x-rays", "natural patches"
IMAGES = 2000


def foreign_sources(data: Data, root: str, substitutes: Mapping[str, str]) -> dict[str, Source | None]:
    """The paper's domains other than the data's own, with None for those that are absent."""

    def has_idx(folder: str) -> bool:
        return all(Path(root, folder, "raw", name).is_file() for name in IDX_FILES)

    xrays = substitutes.get("chestmnist")
    has_xrays = xrays or Path(root, "chestmnist.npz").is_file()
    scenes = "vanhateren" if scene_files(Path(root, "vanhateren")) else "photos"
    side = min(max(data.shape[1], 8), LARGEST_SIZE)
    sources = {
        "mnist": describe_source("mnist", root) if has_idx("MNIST") else None,
        "fashionmnist": describe_source("fashionmnist", root) if has_idx("FashionMNIST") else None,
        XRAYS: describe_source("chestmnist", root, substitute=xrays) if has_xrays else None,
        NATURAL: describe_source(scenes, root, size=side, patch_count=10 * IMAGES),
    }
    name = data.source.name if data.source else ""
    own = (
        XRAYS
        if name.endswith("chestmnist") or (xrays and Path(name) == Path(xrays).absolute())
        else name.removeprefix("c")
    )
    is_natural = name in ("photos", "vanhateren", "paper-patches")
    return {domain: source for domain, source in sources.items() if domain != (NATURAL if is_natural else own)}


def foreign_images(data: Data, sources: Mapping[str, Source | None]) -> dict[str, Tensor]:
    """Test images of each present domain, as input for a model of `data`."""
    return {
        domain: across_domains(*_test_images(source), data.preparation, data.shape)
        for domain, source in sources.items()
        if source
    }


@lru_cache(maxsize=8)
def _test_images(source: Source) -> tuple[Tensor, Preparation]:
    data = load_source(source)
    return spread(data.test, IMAGES), data.preparation
