"""`reproduce`: train what is missing, run the experiments, and judge the paper's claims."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import xarray as xr
from tqdm import tqdm

from pyro_eavae.data.dataset import Data, Source
from pyro_eavae.data.download import MissingData
from pyro_eavae.data.natural import PAPER_FILE, scene_files
from pyro_eavae.data.sources import data_root, load_source
from pyro_eavae.devices import pick_device
from pyro_eavae.errors import UsageError, warn
from pyro_eavae.report.page import Report, check_report_folder
from pyro_eavae.reproduction.extras import EXTRAS
from pyro_eavae.reproduction.image_claims import IMAGE_CLAIMS
from pyro_eavae.reproduction.page import make_page
from pyro_eavae.reproduction.patch_claims import PATCH_CLAIMS
from pyro_eavae.reproduction.studies import ORIGINALS, STUDIES, Study
from pyro_eavae.reproduction.trainer import Trainer
from pyro_eavae.reproduction.verdicts import judge
from pyro_eavae.workflow.analyze import analyze_labelled
from pyro_eavae.workflow.experiments import select, split_choices
from pyro_eavae.workflow.launch import source_for

log = logging.getLogger(__name__)
CLAIMS = sorted([*PATCH_CLAIMS, *IMAGE_CLAIMS], key=lambda claim: claim.experiment)


def reproduce(
    out: str | Path = "runs/reproduction",
    *,
    preset: str = "quick",
    only: Iterable[str | int] | str | None = None,
    seeds: int | Sequence[int] = 1,
    root: str | Path | None = None,
    substitutes: Mapping[str, str] | None = None,
    device: str = "auto",
    steps: int | None = None,
) -> Report:
    """Redo the paper in `out`. Finished runs there are reused, and unfinished ones resumed.

    `only` takes studies, such as `mnist`, and experiments by name or number. `seeds` is a count or a list.
    `substitutes` may name other data for `patches`, `chestmnist` and `chestmnist-64`. `steps` shortens every run.
    """
    if preset not in ("quick", "long", "paper"):
        raise UsageError(f"reproduce takes the preset quick, long or paper, not {preset!r}.")
    if not 0 < (seeds if isinstance(seeds, int) else len(seeds)) <= 100:
        raise UsageError("--seeds takes a count from 1 to 100, or a list such as 0,1,2.")
    seeds = list(range(seeds) if isinstance(seeds, int) else dict.fromkeys(seeds))
    studies, root = _chosen(only, preset), data_root(root)
    stand_ins = _stand_ins(substitutes or {}, root)
    pick_device(device)
    check_report_folder(out)
    loaded: dict[Source, Data] = {}
    trainers, skipped = {}, []
    for study in studies:
        try:
            source = _source(study, preset, root, stand_ins)
            loaded[source] = loaded.get(source) or load_source(source)
        except MissingData as error:
            skipped.append(f"{study.name}: {error} Or name a --substitute.")
            warn(skipped[-1])
            continue
        trainers[study.name] = Trainer(study, loaded[source], Path(out), preset, seeds, device, steps, stand_ins)
    _announce(trainers)
    reports = {
        name: [analyze_labelled(trainer.runs(seed), select(trainer.study.experiments), stand_ins) for seed in seeds]
        for name, trainer in trainers.items()
    }

    def control(study: str, label: str, experiment: int) -> xr.Dataset:
        return trainers[study].control(label, experiment)

    facts = {
        "preset": preset,
        "steps": steps,
        "seeds": seeds,
        "substitutes": stand_ins,
        "claims": [judge(claim, reports, preset, control) for claim in CLAIMS],
        "extras": [judge(claim, reports, preset, control) | {"place": None, "paper": None} for claim in EXTRAS],
    }
    report = make_page(reports, skipped, facts)
    report.save(out)
    return report


def _announce(trainers: Mapping[str, Trainer]) -> None:
    if log.isEnabledFor(logging.INFO):
        seconds = {name: trainer.seconds_left() for name, trainer in trainers.items()}
        each = "".join(f"; {name} {tqdm.format_interval(left)}" for name, left in seconds.items() if left)
        total = tqdm.format_interval(sum(seconds.values()))
        log.info("Estimated training still to do: %s in all%s. The experiments come on top.", total, each)


def _chosen(only: Iterable[str | int] | str | None, preset: str) -> list[Study]:
    keys, names = split_choices(only or []), [study.name for study in STUDIES]
    try:
        numbers = {experiment.number for experiment in select([key for key in keys if key not in names])}
    except UsageError as error:
        raise UsageError(f"{error} Or give a study: {', '.join(names)}.") from None
    usual = [study for study in STUDIES if not (study.is_slow and preset == "quick")]
    studies = [study for study in STUDIES if study.name in keys] or usual
    narrowed = [study._replace(experiments=tuple(sorted(numbers.intersection(study.experiments)))) for study in studies]
    if not (chosen := [study for study in narrowed if study.experiments]):
        raise UsageError("None of those experiments is run in those studies.")
    return chosen


def _stand_ins(substitutes: Mapping[str, str], root: str) -> dict[str, str]:
    if unknown := set(substitutes) - set(ORIGINALS):
        raise UsageError(f"Only {', '.join(ORIGINALS)} take a substitute, not {unknown.pop()!r}.")
    for name, path in substitutes.items():
        if name != "patches" and not Path(path).is_file():
            raise UsageError(f"The substitute {path} is not a file.")
    has_only_scenes = not Path(root, PAPER_FILE).is_file() and scene_files(Path(root, "vanhateren"))
    return ({"patches": "vanhateren"} if has_only_scenes else {}) | dict(substitutes)


def _source(study: Study, preset: str, root: str, stand_ins: dict[str, str]) -> Source:
    if study.data == "patches":
        return source_for(preset, stand_ins.get("patches", "paper-patches"), root)
    if study.data == "chestmnist-64":
        return source_for(preset, "chestmnist", root, size=64, substitute=stand_ins.get(study.data))
    substitute = stand_ins.get("chestmnist") if study.data.endswith("chestmnist") else None
    return source_for(preset, study.data, root, substitute=substitute)
