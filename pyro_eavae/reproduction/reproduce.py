"""`reproduce`: train what is missing, run the experiments, and judge the paper's claims."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyro_eavae.data.dataset import Data
from pyro_eavae.data.download import MissingData
from pyro_eavae.data.natural import PAPER_FILE, scene_files
from pyro_eavae.data.sources import data_root, load_source
from pyro_eavae.devices import pick_device
from pyro_eavae.errors import UsageError, warn
from pyro_eavae.report.page import Report, Table, check_report_folder
from pyro_eavae.reproduction.claims import CLAIMS
from pyro_eavae.reproduction.studies import STUDIES, Study, twin
from pyro_eavae.reproduction.verdicts import FAILS, HOLDS, NOT_RUN, judge
from pyro_eavae.runs.run import Run
from pyro_eavae.training.assemble import build
from pyro_eavae.workflow.analyze import analyze_labelled
from pyro_eavae.workflow.experiments import select, split_choices
from pyro_eavae.workflow.fitting import fit
from pyro_eavae.workflow.launch import source_for

log = logging.getLogger(__name__)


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
    `substitutes` may name other data for `chestmnist` and for `patches`. `steps` shortens every run.
    """
    if preset not in ("quick", "paper"):
        raise UsageError(f"reproduce takes the preset quick or paper, not {preset!r}.")
    if not 0 < (seeds if isinstance(seeds, int) else len(seeds)) <= 100:
        raise UsageError("--seeds takes a count from 1 to 100, or a list such as 0,1,2.")
    seeds = list(range(seeds) if isinstance(seeds, int) else dict.fromkeys(seeds))
    studies, root = _chosen(only), data_root(root)
    stand_ins = _stand_ins(substitutes or {}, root)
    pick_device(device)
    check_report_folder(out)
    reports: dict[str, list[Report]] = {}
    skipped = []
    for study in studies:
        try:
            data = _load(study, preset, root, stand_ins)
        except MissingData as error:
            skipped.append(f"{study.name}: {error} Or name a --substitute.")
            warn(skipped[-1])
            continue
        for seed in seeds:
            folder = Path(out, "runs", preset, study.name)
            runs = _train(study, data, folder, preset, seed=seed, device=device, steps=steps)
            reports.setdefault(study.name, []).append(analyze_labelled(runs, select(study.experiments), stand_ins))
    report = _page(reports, skipped, preset, seeds, stand_ins, steps)
    report.save(out)
    return report


def _chosen(only: Iterable[str | int] | str | None) -> list[Study]:
    keys, names = split_choices(only or []), [study.name for study in STUDIES]
    try:
        numbers = {experiment.number for experiment in select([key for key in keys if key not in names])}
    except UsageError as error:
        raise UsageError(f"{error} Or give a study: {', '.join(names)}.") from None
    studies = [study for study in STUDIES if study.name in keys] or STUDIES
    narrowed = [study._replace(experiments=tuple(sorted(numbers.intersection(study.experiments)))) for study in studies]
    if not (chosen := [study for study in narrowed if study.experiments]):
        raise UsageError("None of those experiments is run in those studies.")
    return chosen


def _stand_ins(substitutes: Mapping[str, str], root: str) -> dict[str, str]:
    if unknown := set(substitutes) - {"patches", "chestmnist"}:
        raise UsageError(f"Only patches and chestmnist take a substitute, not {unknown.pop()!r}.")
    if "chestmnist" in substitutes and not Path(substitutes["chestmnist"]).is_file():
        raise UsageError(f"The substitute {substitutes['chestmnist']} is not a file.")
    has_only_scenes = not Path(root, PAPER_FILE).is_file() and scene_files(Path(root, "vanhateren"))
    return ({"patches": "vanhateren"} if has_only_scenes else {}) | dict(substitutes)


def _load(study: Study, preset: str, root: str, stand_ins: dict[str, str]) -> Data:
    if study.data == "patches":
        return load_source(source_for(preset, stand_ins.get("patches", "paper-patches"), root))
    substitute = stand_ins.get("chestmnist") if study.data.endswith("chestmnist") else None
    return load_source(source_for(preset, study.data, root, substitute=substitute))


def _train(study: Study, data: Data, folder: Path, preset: str, seed: int, **plan: Any) -> dict[str, Run]:
    models = {model: {"model": model} for model in study.models} | dict(twin(model, preset) for model in study.models)
    runs = {}
    for label, identity in models.items():
        log.info("%s: %s, seed %d.", study.name, label, seed)
        vae = build(data=data, preset=preset, seed=seed, reads_contrast=False, **identity, **study.options)  # type: ignore[arg-type]
        runs[label] = fit(vae, data, out=folder / f"{label}-seed{seed}", resume=True, seed=seed, fading=0, **plan)
    return runs


def _page(
    reports: dict[str, list[Report]],
    skipped: list[str],
    preset: str,
    seeds: list[int],
    stand_ins: dict[str, str],
    steps: int | None,
) -> Report:
    rows = [judge(claim, reports, preset) for claim in CLAIMS]
    counts = Counter(row["verdict"] for row in rows)
    shortened = f", cut to {steps} steps" if steps else ""
    originals = {"patches": "the paper's patches", "chestmnist": "ChestMNIST"}
    medians = f"Figures in the table are medians over seeds {', '.join(map(str, seeds))}. "
    summary = [
        f"Of {len(rows)} claims, {counts[HOLDS]} hold, {counts[FAILS]} do not hold and {counts[NOT_RUN]} were not run.",
        f"Preset {preset}{shortened}. {medians * (len(seeds) > 1)}The plots show seed {seeds[0]}. Verdicts come from "
        "plain mean-field encoders, as in the paper: the conditional encoder has divisive normalisation built in.",
        *(f"{Path(path).name} stands in for {originals[name]}." for name, path in stand_ins.items()),
    ]
    if preset == "quick" and "patches" in reports:
        summary.append("Patch models start from ICA, so their filters are not evidence that training alone finds them.")
    columns = ("experiment", "claim", "study", "model", "paper", "ours", "verdict", "rule", "conditional_encoder")
    table = Table("", [key.replace("_", " ") for key in columns], [[row[key] for key in columns] for row in rows])
    sections = []
    for study, (first, *_) in reports.items():
        for index, section in enumerate(first.sections):
            notes = [*(first.summary if index == 0 else []), *section.notes]
            sections.append(
                replace(section, name=f"{study}-{section.name}", title=f"{study}: {section.title}", notes=notes)
            )
        skipped += [line for line in first.skipped if "needs a scale latent" not in line]
    facts = {"preset": preset, "seeds": seeds, "substitutes": stand_ins, "claims": rows}
    return Report(
        "The Explaining-Away VAE paper, redone", summary, sections, list(dict.fromkeys(skipped)), facts, table
    )
