"""Run folders of formats 1 to 3, made into today's as they are read. No other file knows an earlier format.

The folders themselves are never rewritten. A field that a format lacks, and that is not set here, has a default that
means what that format did.
"""

import json
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_eavae.data.dataset import MEDMNIST, Source, shuffled_rows
from pyro_eavae.data.preparation import Shape
from pyro_eavae.data.splits import SPLITS, STRIPS, SplitRecord
from pyro_eavae.errors import EavaeError, warn
from pyro_eavae.files import holds_run
from pyro_eavae.models.config import USER_MODULE
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.priors import PriorSpec
from pyro_eavae.runs.manifest import Manifest, Provenance
from pyro_eavae.training.presets import vector_latents

log = logging.getLogger(__name__)

PRIORS = ("scale_prior", "latent_prior")
FEWEST_WHOLE_SCENES_OF_FORMAT_1 = 100
SUFFIXES_OF_FORMAT_1 = re.compile(r"\.(png|jpe?g|jfif|tiff?|bmp|webp|dcm|dicom|np[yz])")
OF_THE_LIKELIHOOD = ("likelihood", "sigma", "learn_sigma", "background", "is_smooth", "learns_named_scale")
WEIGHT_PREFIXES = {
    "encoder.reading.": "encoder.linearisation.",
    "encoder.reader.": "encoder.s_head.",
    "decoder.turn": "decoder.rotation",
}
# From the names that formats 1 and 2 gave a detector's tensors to today's. The first prefix that matches counts.
DETECTOR_PREFIXES = {
    "fine.model.textures.": "texture.density.images.",
    "fine.model.usual": "texture.density.window_mean",
    "fine.model.spread": "texture.density.window_sd",
    "fine.model.": "texture.density.",
    "fine.rarities": "texture.tails",
    "crops.patches": "crops.areas",
    "crops.patch_surprises": "crops.patch_nlls",
    "crops.": "crops.",
    "directions": "density.directions",
    "": "density.mixture.",
}
PATCH_FEATURES, PATCHES_PER_SIDE = 8, 32


def manifest(content: dict[str, Any], folder: Path, twin_folder: Path) -> dict[str, Any]:
    """The content of `run.json`, with today's fields. `format_version` still says how the other files were written."""
    if "run_id" in content:
        return content
    data, command = content["data"], folder / ".command.json"
    content.pop("code_digest", None)
    data.pop("is_guessed", None)
    data["kind"] = "unscaled" if data["kind"] == "own" else data["kind"]
    data["keeps_covariates"] = bool(data.get("covariates"))
    if content["format_version"] < 3:
        has_twin = holds_run(twin_folder)
        if data["source"]:
            _source(data)
    else:
        has_twin = command.is_file() and json.loads(command.read_bytes())["twin"]
    content["twin"] = "" if has_twin else None  # no older run has an id
    if content["format_version"] == 1:
        priors = {name: PriorSpec(**prior) for name in PRIORS if (prior := content["architecture"][name])}
        content["own_parts"] = {name: str(prior) for name, prior in priors.items() if prior.own}
    if content["format_version"] == 2 and data["like"] == "noisy":  # the patches of `restore`, in units of their noise
        data |= {"like": "own", "kind": "unscaled", "is_kept": True}
        content["has_detector"] = False
    return content


def _source(data: dict[str, Any]) -> None:
    source = data["source"]
    if source.pop("rules", 1) == 1:
        source["range_from_bits"] = 16
        name = source["name"].removeprefix("shuffled-").replace("cchest", "chest")
        if name in MEDMNIST and source["size"] in (64, 128, 224):  # it enlarged the 28-pixel file to any size
            source["substitute"] = source["substitute"] or os.path.abspath(f"{source['root']}/{name}.npz")
    if source["patches"] and os.path.isabs(source["name"]) and not data["log"]:
        data["gain"] = 1.0  # a run that went on from the photographs to a user's own kept a gain that it never applied


def split_record(run: Provenance, source: Source) -> SplitRecord | None:
    """The run's record. Format 1 kept none, so that of a user's pictures is made again from those in `source`."""
    path = Path(source.name.removeprefix("shuffled-"))
    if run.settings.format_version > 1 or not (path.is_absolute() and path.exists()):
        return run.split_record
    from pyro_eavae.data.datasets import labelled, natural  # late: a run on tensors needs no file format

    has_own_splits = not (source.patches or source.group_by) and labelled.has_medmnist_layout(path)
    if has_own_splits or path.suffix.lower() == ".pkl" or natural.scene_files(path):
        return None
    return _split_by_names(source.model_copy(update={"name": str(path)}), run.settings.architecture.shape)


def _split_by_names(source: Source, shape: Shape) -> SplitRecord:
    """Format 1 read fewer kinds of file, and split a user's pictures by their position among the sorted names."""
    from pyro_eavae.data.contents import all_parts
    from pyro_eavae.data.folders import read_entries
    from pyro_eavae.data.formats.io import start_of, suffix_of
    from pyro_eavae.data.groups import stated_group

    parts = [
        part
        for part in all_parts(source.name)
        if os.path.isfile(part.file) and "label" not in (part.key or "")
        if SUFFIXES_OF_FORMAT_1.fullmatch(suffix_of(part.file)) or start_of(part.file)[128:132] == b"DICM"
    ]
    entries = [entry for entry, _ in read_entries(parts, source, shape, is_reload=True)]
    if source.patches and not source.group_by and len(entries) < FEWEST_WHOLE_SCENES_OF_FORMAT_1:
        splits = [STRIPS[row % len(STRIPS)] for row in range(len(entries))]
    else:
        names = [stated_group(entry, source) if source.group_by else entry.name for entry in entries]
        distinct, numbers = np.unique(names, return_inverse=True)
        val, test = (max(1, round(share * len(distinct))) for share in (0.1, 0.2))
        by_rank = np.repeat(SPLITS, [max(0, len(distinct) - val - test), val, test])
        splits = by_rank[shuffled_rows(len(distinct)).numpy()][numbers].tolist()
    record = SplitRecord([entry.fingerprint for entry in entries], splits)
    return record if source.patches else record.select(shuffled_rows(len(entries)).tolist())


def weights(saved: Manifest, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights, or a part of a checkpoint, under today's names."""
    if saved.format_version > 2:
        return tensors
    for old, new in WEIGHT_PREFIXES.items():
        tensors = {re.sub(f"^{re.escape(old)}", new, name): value for name, value in tensors.items()}
    return tensors


def detector(old: dict[str, Tensor], is_of_patches: bool) -> dict[str, Tensor]:
    """The same detector in today's tensors. It counted held-out pictures as independent, and sampled large ones."""
    if "calibration" not in old:  # it is today's, or there is none
        return old
    scores = old.get("crops.calibration", old["calibration"][None])
    new = {"calibration.scores": scores, "calibration.effective_sizes": torch.full((len(scores),), scores.shape[1])}
    if is_of_patches:  # without crops of its own it has one size, where a picture's score is its patches' mean
        new["crops.areas"], new["crops.patch_nlls"] = torch.tensor([1]), old["calibration"].clone()
        new["crops.centres"] = scores.new_zeros(1, PATCH_FEATURES)
        new["crops.precisions"] = scores.new_zeros(1, PATCH_FEATURES, PATCH_FEATURES)
        new["crops.most_per_side"] = torch.tensor(PATCHES_PER_SIDE)
    for name in old.keys() - {"calibration", "on_pictures", "crops.calibration", "crops.are_thinned"}:
        prefix = next(prefix for prefix in DETECTOR_PREFIXES if name.startswith(prefix))
        new[name.replace(prefix, DETECTOR_PREFIXES[prefix], 1).replace(".unit", ".sd")] = old[name]
    return new


def had_other_presets(saved: Manifest) -> bool:
    """Whether the run's release had other default settings, so that repeating its call would plan another training.

    Those releases also did not record the run, if any, from which training started.
    """
    return saved.format_version < 3


def picture_check(saved: Manifest) -> Callable[[Any], None] | None:
    """What refuses a picture that the release which trained the run read otherwise."""

    def check(picture: Any) -> None:
        if picture.frame.is_read_otherwise:
            raise EavaeError(
                f"{picture.name}: the release that trained this run read its lookup table, palette or no-data pixels "
                "otherwise, so the numbers would be wrong. Train the run again."
            )

    return check if saved.format_version < 3 else None


def adapt_model(saved: Manifest, vae: EAVAE) -> Manifest:
    """Make a model that was built today what the same call built then. It returns the settings that it must match."""
    then, now = saved.architecture, vae.architecture
    older = ["data_schema"] if saved.format_version < 4 else []
    if saved.format_version < 4 and (then.likelihood, now.likelihood) == ("normal", "structured"):
        log.info("The run keeps its likelihood, normal, which was the default when it was trained.")
        older += OF_THE_LIKELIHOOD
    if saved.format_version < 4 and len(then.shape) == 1:
        rows = saved.data.sizes[0], sys.maxsize  # the default number of units was not limited by the rows
        if [now.latents, then.latents] == [vector_latents(then.shape[0], count) for count in rows]:
            older.append("latents")
    if saved.format_version == 1 and now.encoder == then.encoder != USER_MODULE:
        older += ["latent_guide", "reads_contrast"]
    if (settings := now.model_copy(update={name: getattr(then, name) for name in older})) != now:
        given: Any = vae._built.given  # type: ignore[union-attr]
        guide = settings.latent_guide if "latent_guide" in older else given.latent_guide
        vae.parts.rebuild(settings, likelihood=given.likelihood, decoder=given.decoder, latent_guide=guide)
    if saved.format_version > 1:
        return saved
    for name in saved.own_parts:
        if not (prior := getattr(then, name)).parameters:
            warn(f"This older run recorded only the name of its prior, {prior}. Make sure that yours is the same.")
    return saved.model_copy(update={"own_parts": vae.parts.user_classes})  # it recorded only a user's priors
