"""Natural images: the embedded photographs, van Hateren's scenes, and the paper's own patches."""

from functools import cache, partial
from pathlib import Path

import numpy as np
import skimage.data
import torch
from torch import Tensor

from pyro_eavae.data.dataset import Data, Source, shuffled_rows
from pyro_eavae.data.download import MissingData
from pyro_eavae.data.ledger import Ledger, Past, deal_strips, fingerprint, follow
from pyro_eavae.data.patches import Scene, patch_data
from pyro_eavae.data.pickled import read_pickled_arrays
from pyro_eavae.data.preparation import Preparation, with_channels
from pyro_eavae.errors import EavaeError, UsageError

# The pictures inside scikit-image's wheel that are CC0 or in the public domain.
PHOTOS = ("camera", "grass", "gravel", "brick", "chelsea", "coffee", "astronaut", "rocket")
SCENE_SHAPE, SCENE_BORDER = (1024, 1536), 2
TELLING_BYTES = 2**18  # enough of a scene to tell it from any other
PAPER_FILE = "fakelabeled_natural_commonfiltered_640000_40px.pkl"


def photos(source: Source, past: Past) -> Data:
    fingerprints = [fingerprint(np.frombuffer(name.encode(), "u1")[None]) for name in PHOTOS]  # they never change
    return _standardised([partial(_photo, name) for name in PHOTOS], fingerprints, source, past, log=False)


def vanhateren(source: Source, past: Past) -> Data:
    folder = Path(source.substitute or Path(source.root, "vanhateren"))
    if not (files := scene_files(folder)):
        raise MissingData(f"No van Hateren scenes found. Put some of their .iml or .imc files in {folder}.")
    fingerprints = [fingerprint(np.fromfile(file, "u1", TELLING_BYTES)[None]) for file in files]
    return _standardised([partial(_log_scene, file) for file in files], fingerprints, source, past, log=True)


def paper_patches(source: Source, _past: Past) -> Data:
    """The file is whitened already, and does not say how."""
    file = Path(source.substitute or Path(source.root, PAPER_FILE))
    if source.size not in (None, 40):
        raise UsageError("The paper's patches are whitened at 40×40, so they cannot take another --size.")
    if not file.is_file():
        raise MissingData(f"The paper's patches (4.5 GB) are missing. Save them from Zenodo record 10245168 as {file}.")
    arrays = read_pickled_arrays(file, ("train_images", "test_images"))
    if any(array.shape[1:] != (1600,) for array in arrays):
        raise EavaeError(f"{file} should hold train_images and test_images of shape (N, 1600).")
    seen, test = (array.reshape(-1, 1, 40, 40) for array in arrays)
    rows = shuffled_rows(len(seen))[: source.patch_count].numpy()
    train, val = (
        torch.from_numpy(seen[part].astype("f4", copy=False)) for part in np.split(rows, [len(rows) * 4 // 5])
    )
    return Data(train, val, torch.from_numpy(test.astype("f4")), Preparation("patches"))


def scene_files(folder: Path) -> list[Path]:
    """One file per scene. Where both forms are present, the linear `.iml`."""
    files = [file for file in folder.glob("[!.]*") if file.suffix.lower() in (".iml", ".imc")]
    return list({file.stem: file for file in sorted(files, key=lambda file: file.name.lower())}.values())


@cache
def _photo(name: str) -> Tensor:
    pixels = torch.from_numpy(np.atleast_3d(getattr(skimage.data, name)()).copy())
    return with_channels(pixels.permute(2, 0, 1).float() / 255, 1)


def _log_scene(file: Path) -> Tensor:
    if (size := file.stat().st_size) != (expected := 2 * SCENE_SHAPE[0] * SCENE_SHAPE[1]):
        raise EavaeError(f"{file} is cut off or is no van Hateren scene: it has {size:,} bytes, not {expected:,}.")
    intensity = np.fromfile(file, ">u2").reshape(1, *SCENE_SHAPE)[..., SCENE_BORDER:-SCENE_BORDER]
    return torch.from_numpy(intensity.astype("f4")).clamp(min=1).log()


def _standardised(scenes: list[Scene], fingerprints: list[int], source: Source, past: Past, log: bool) -> Data:
    def standard(scene: Scene) -> Tensor:
        pixels = scene()
        return (pixels - pixels.mean()) / pixels.std().clamp(min=1e-8)

    if past.is_reload and past.ledger:
        rows, ledger = follow(past.ledger, fingerprints, source.substitute or source.name)
        scenes = [scenes[row] for row in rows]
    else:
        ledger = Ledger(fingerprints, deal_strips(fingerprints, past.known()), past.known())
    typical_sd = max(float(np.median([scene().std() for scene in scenes[:50]])), 1e-8)
    preparation = past.preparation or Preparation("patches", log, 1 / typical_sd)
    return patch_data([partial(standard, scene) for scene in scenes], source, preparation, ledger, mirror=True)
