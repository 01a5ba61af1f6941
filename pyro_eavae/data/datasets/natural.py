"""Natural images: the embedded photographs, van Hateren's scenes, and the paper's own patches."""

from dataclasses import replace
from functools import cache, partial
from importlib import resources
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pyro_eavae.data.dataset import Data, MissingData, Scene, Source, shuffled_rows
from pyro_eavae.data.preparation import Preparation, with_channels
from pyro_eavae.data.scenes import patch_data
from pyro_eavae.data.splits import ResumeState, SplitRecord, assign_strips, find_recorded, fingerprint
from pyro_eavae.errors import EavaeError, UsageError

# The pictures inside scikit-image's wheel that are CC0 or in the public domain.
PHOTOS = (
    *(f"{name}.png" for name in ("camera", "grass", "gravel", "brick", "chelsea", "coffee", "astronaut")),
    "rocket.jpg",
)
SCENE_SHAPE, SCENE_BORDER = (1024, 1536), 2
TELLING_BYTES = 2**18  # enough of a scene to tell it from any other
SCENES_FOR_THE_GAIN = 50
PAPER_FILE = "fakelabeled_natural_commonfiltered_640000_40px.pkl"


def photos(source: Source, resume: ResumeState) -> Data:
    # They never change, so their names are fingerprint enough.
    fingerprints = [fingerprint(np.frombuffer(Path(name).stem.encode(), "u1")[None]) for name in PHOTOS]
    return _in_strips([partial(_photo, name) for name in PHOTOS], fingerprints, source, resume, log=False)


def vanhateren(source: Source, resume: ResumeState) -> Data:
    folder = Path(source.substitute or Path(source.root, "vanhateren"))
    if not (files := scene_files(folder)):
        raise MissingData(f"No van Hateren scenes found. Put some of their .iml or .imc files in {folder}.")
    fingerprints = [fingerprint(np.fromfile(file, "u1", TELLING_BYTES)[None]) for file in files]
    return _in_strips([partial(_log_scene, file) for file in files], fingerprints, source, resume, log=True)


def paper_patches(source: Source, _resume: ResumeState) -> Data:
    """The file is whitened already, and does not say how."""
    from pyro_eavae.data.formats.pickled import read_pickled_arrays  # the photographs need no file format of ours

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
    train, val = torch.from_numpy(seen[rows].astype("f4", copy=False)).tensor_split([len(rows) * 4 // 5])
    return Data(train, val, torch.from_numpy(test.astype("f4")), Preparation("patches"), source=source)


def scene_files(folder: Path) -> list[Path]:
    """One file per scene. Where both forms are present, the linear `.iml`."""
    files = [file for file in folder.glob("[!.]*") if file.suffix.lower() in (".iml", ".imc")]
    return list({file.stem: file for file in sorted(files, key=lambda file: file.name.lower())}.values())


@cache
def _photo(name: str) -> Tensor:
    """scikit-image's own reader takes longer to import than all of the patches take to cut."""
    with Image.open(str(resources.files("skimage") / "data" / name)) as image:
        pixels = torch.from_numpy(np.atleast_3d(np.array(image)))
    return with_channels(pixels.permute(2, 0, 1).float() / 255, 1)


def _log_scene(file: Path) -> Tensor:
    if (size := file.stat().st_size) != (expected := 2 * SCENE_SHAPE[0] * SCENE_SHAPE[1]):
        raise EavaeError(f"{file} is cut off or is no van Hateren scene: it has {size:,} bytes, not {expected:,}.")
    intensity = np.fromfile(file, ">u2").reshape(1, *SCENE_SHAPE)[..., SCENE_BORDER:-SCENE_BORDER]
    return torch.from_numpy(intensity.astype("f4")).clamp(min=1).log()


def _standardised(scene: Scene) -> Tensor:
    pixels = scene()
    return (pixels - pixels.mean()) / pixels.std().clamp(min=1e-8)


def _in_strips(scenes: list[Scene], fingerprints: list[int], source: Source, resume: ResumeState, log: bool) -> Data:
    """Each scene is standardised, as in the paper. New pictures get the gain of a typical one."""
    if resume.is_reload and resume.split_record:
        rows, record = find_recorded(resume.split_record, fingerprints, source.substitute or source.name)
        scenes = [scenes[row] for row in rows]
    else:
        record = SplitRecord(fingerprints, assign_strips(fingerprints, fingerprints, resume.known()), resume.known())
    typical_sd = max(float(np.median([scene().std() for scene in scenes[:SCENES_FOR_THE_GAIN]])), 1e-8)
    preparation = resume.preparation or Preparation("patches", log, 1 / typical_sd)
    scenes = [partial(_standardised, scene) for scene in scenes]
    data = patch_data(scenes, record.fingerprints, source, preparation, record, mirror=True)
    return replace(data, test_is_normal=True)
