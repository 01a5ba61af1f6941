"""A user's own files as a data set: whole images, or patches of large ones."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.batching import Subset, map_temporary, subsample_rows
from pyro_eavae.data.archives import joined
from pyro_eavae.data.contents import Part, training_parts
from pyro_eavae.data.dataset import Data, Scene, Source, annotation_fields
from pyro_eavae.data.groups import Entry, find_again, split_anew
from pyro_eavae.data.pictures import AmbiguousRange, Picture
from pyro_eavae.data.preparation import Preparation, Shape, conform, default_size, for_channels
from pyro_eavae.data.scenes import patch_data, patch_size
from pyro_eavae.data.splits import SPLITS, ResumeState, fingerprint, numbered
from pyro_eavae.errors import EavaeError, warn
from pyro_eavae.progress import progress_bar
from pyro_eavae.schema import listed

IN_MEMORY_LIMIT = 2**30
SAMPLED_FILES = 200
LINE = "\n  "


class Cache:
    """Decoded pictures in a temporary file, since they may not fit in memory."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 (it must stay open while it is mapped)
        self.values = np.empty(0, "f4")

    def add(self, pixels: Tensor) -> Scene:
        """Store a picture, and give the function that reads it once the cache is finished."""
        start = self.file.tell() // self.values.itemsize
        self.file.write(pixels.contiguous().numpy().data)
        return partial(self._read, start, pixels.shape)

    def finish(self) -> None:
        if self.file.tell():
            self.values = map_temporary(self.file).view("f4")
        else:
            self.file.close()
        del self.file  # so that the data can be sent to another process

    def _read(self, start: int, shape: Shape) -> Tensor:
        return torch.tensor(self.values[start : start + math.prod(shape)].reshape(shape))


def from_folder(source: Source, resume: ResumeState) -> Data:
    """Read every picture once, and then assign the splits, or find those of the run that is reloaded."""
    recorded = resume.split_record if resume.is_reload else None
    parts = training_parts(source.name, source.ignore, is_reload=bool(recorded))
    shape = resume.shape or _shape_for(parts, source)
    entries, scenes, resized = _decode(parts, source, shape, resume)
    seen = resume.known()
    entries, record, groups = find_again(entries, source, recorded) if recorded else split_anew(entries, source, seen)
    rows, known = np.array([entry.row for entry in entries]), joined([entry.annotations for entry in entries])
    test_is_normal = all(entries[row].split == "train" for row in record.rows_of("test"))
    if source.patches:
        if "covariates" in known:
            raise EavaeError(f"{source.name} has covariates, which patches cannot take. Train on whole images.")
        preparation = resume.preparation or Preparation("patches")
        scenes = [partial(_in_scene_units, scenes[row], preparation) for row in rows]
        return replace(patch_data(scenes, groups, source, preparation, record), test_is_normal=test_is_normal)

    by_split = {split: record.rows_of(split) for split in SPLITS}
    stored = [Subset(resized, rows[chosen]) for chosen in by_split.values()]
    train, val, test = stored if resized.nbytes > IN_MEMORY_LIMIT else (images[:] for images in stored)
    # Subfolders are classes only if training and test share some. A patient's folder is in one split alone.
    labels = known.pop("labels", np.array(["".join(entry.part.folders[:1]) for entry in entries]))
    if len(trained := set(labels[by_split["train"]])) > 1 and trained & set(labels[by_split["test"]]):
        known["labels"] = labels
    fields = annotation_fields(known | {"groups": numbered(groups)}, by_split, resume.schema)
    if scenes:
        fields["pictures"] = {split: [scenes[row] for row in rows[chosen]] for split, chosen in by_split.items()}
    return Data(train, val, test, **fields, test_is_normal=test_is_normal, source=source, split_record=record)


def read_entries(
    parts: list[Part], source: Source, shape: Shape, is_reload: bool, check_picture: Callable | None = None
) -> Iterator[tuple[Entry, Tensor]]:
    """Each picture that a model of `shape` can use. On a reload, the run's record tells whether any is missed."""
    skipped, count = [], 0
    for part in progress_bar(parts, "reading", unit=" files", delay=2, leave=False):
        for number, picture in enumerate(part.read(source.scaling)):
            try:
                pixels = _usable(picture, source, shape)
            except EavaeError as error:
                skipped.append(f"{picture.name}: {error}")
                if isinstance(error, AmbiguousRange) and not is_reload:  # skipping would drop the darkest images
                    raise EavaeError(skipped[-1]) from None
                continue
            frame = picture.frame
            assert frame
            if check_picture and part.split:
                check_picture(picture)
            known = {role: rows[number : number + 1] for role, rows in part.annotations.items()}
            yield Entry(count, picture.name, fingerprint(frame.pixels), part, part.split, frame.patient, known), pixels
            count += 1
    if not count:
        raise EavaeError(f"No image in {source.name} can be used. {''.join(skipped[:1])}")
    if skipped and not is_reload:
        warn(f"Skipped {len(skipped)} of {len(skipped) + count} images:{LINE}{listed(skipped, LINE)}")


def _decode(
    parts: list[Part], source: Source, shape: Shape, resume: ResumeState
) -> tuple[list[Entry], list[Scene], np.ndarray]:
    """The pictures, the functions that read them at their own size if any is larger than `shape`, and all resized."""
    entries, scenes, is_any_larger = [], [], source.patches
    originals, resized = Cache(), Cache()
    for entry, pixels in read_entries(parts, source, shape, resume.is_reload, resume.check_picture):
        entries.append(entry)
        is_any_larger |= max(pixels.shape[1:]) > shape[-1]
        if source.patches or entry.name != entry.part.file:
            scenes.append(originals.add(pixels))
        else:  # a file of one picture is quick to read again
            scenes.append(partial(_read_again, entry.part, source, shape))
        if not source.patches:
            resized.add(conform(pixels[None], shape))
    originals.finish()
    resized.finish()
    return entries, scenes if is_any_larger else [], resized.values.reshape(-1, *shape)


def _shape_for(parts: list[Part], source: Source) -> Shape:
    """The model's input, by the options or else by a sample of the files."""
    firsts = (next(parts[row].read(source.scaling)) for row in subsample_rows(len(parts), SAMPLED_FILES))
    shapes = [picture.pixels.shape for picture in firsts if picture.pixels is not None] or [torch.Size((1, 1, 1))]
    side = float(np.median([max(shape[1:]) for shape in shapes]))
    size = patch_size(source) if source.patches else source.size or default_size(side)
    if source.colour is not None:
        return 3 if source.colour else 1, size, size
    grey_or_colour = 3 if any(shape[0] == 3 for shape in shapes) else 1  # they can share a model
    counts = Counter(grey_or_colour if shape[0] in (1, 3) else shape[0] for shape in shapes)
    return counts.most_common(1)[0][0], size, size


def _read_again(part: Part, source: Source, shape: Shape) -> Tensor:
    return _usable(next(part.read(source.scaling)), source, shape)


def _in_scene_units(scene: Scene, preparation: Preparation) -> Tensor:
    return preparation.scene(scene())


def _usable(picture: Picture, source: Source, shape: Shape) -> Tensor:
    if picture.pixels is None:
        raise picture.error or EavaeError()
    if source.patches and min(picture.pixels.shape[1:]) < shape[-1]:
        raise EavaeError("It is smaller than one patch.")
    return for_channels(picture.pixels, shape[0])
