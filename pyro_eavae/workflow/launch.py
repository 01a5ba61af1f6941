"""From names and flags to a trained run: what `svi` and `reproduce` do before they report."""

from itertools import count
from pathlib import Path
from typing import Any

from pyro_eavae.data.dataset import Source
from pyro_eavae.data.sources import describe_source, gives_patches, load_source, relocated
from pyro_eavae.errors import UsageError
from pyro_eavae.models.architecture import Architecture
from pyro_eavae.models.priors import PriorSpec, split_name
from pyro_eavae.runs.folder import CHECKPOINT, MANIFEST, RunFolder
from pyro_eavae.runs.run import Run, recreate
from pyro_eavae.settings import given
from pyro_eavae.training import workers
from pyro_eavae.training.assemble import build
from pyro_eavae.training.plan import Plan
from pyro_eavae.training.presets import PATCH_OPTIONS
from pyro_eavae.workflow.fitting import fit, refuse_to_overwrite

RUNS = Path("runs")


def start_run(out: Path, device: str, *, resume: bool = False, overwrite: bool = False, **flags: Any) -> Run:
    """Train a run from `model`, `data`, `root` and any option of `load_data`, `build` or `fit`."""
    data_options, model_options, plan = _sort(flags)
    if "model" not in model_options:
        raise UsageError(f"There is no run to resume in {out}. Give --model." if resume else "Give --model.")
    split_name(model_options["model"])
    if not (resume or overwrite):
        workers.by_leader(lambda: refuse_to_overwrite(RunFolder(out)))
    data = load_source(source_for(model_options.get("preset", "quick"), **data_options))
    vae = build(data=data, seed=plan.get("seed", 0), **model_options)
    return fit(vae, data, out=out, device=device, resume=resume, overwrite=overwrite, **plan)


def resume_run(out: Path, device: str, **flags: Any) -> Run:
    """Go on with the settings that the folder holds. Any that are given again must agree with them."""
    folder = RunFolder(out)
    if not workers.by_leader(lambda: folder.has(MANIFEST)):
        return start_run(out, device, resume=True, **flags)
    saved = folder.read_manifest()
    if saved.data.source is None:
        raise UsageError("This run was trained on tensors. Resume it in Python, with fit(..., resume=True).")
    data_options, model_options, plan = _sort(flags)
    source = describe_source(**dict(relocated(saved.data.source, data_options.get("root"))) | data_options)
    model_options |= {name: PriorSpec.of(value) for name, value in model_options.items() if name.endswith("_prior")}
    if "model" in model_options:
        model_options["model"] = "-".join(split_name(model_options["model"]))
    asked = {
        "architecture": Architecture.checked(**dict(saved.architecture) | model_options),
        "data": saved.data.model_copy(update={"source": source}),
    }
    saved.require_same(saved.model_copy(update=asked), out)
    has_started = saved.checks is not None or folder.has(CHECKPOINT)
    data = load_source(source, folder.read_preparation(saved) if has_started else None)
    plan = dict(saved.plan) | ({"steps": None} if "epochs" in plan else {}) | plan
    return fit(recreate(saved.architecture, seed=saved.plan.seed), data, out=out, device=device, resume=True, **plan)


def source_for(preset: str, name: str = "photos", root: str | None = None, **options: Any) -> Source:
    """The data, cut as the preset wants it unless the options say otherwise."""
    source = describe_source(name, root, **options)
    usual = dict(PATCH_OPTIONS.get(preset, {})) if gives_patches(source) else {}
    if name == "photos":  # eight pictures do not hold more distinct patches
        usual.pop("patch_count", None)
    return describe_source(name, root, **usual | given(options))


def default_folder(model: str, data: str, resume: bool) -> Path:
    """`runs/MODEL-DATA`, numbered past any that are taken; to resume, the last that is."""
    name = f"{'-'.join(split_name(model))}-{Path(data).absolute().stem}"
    previous = RUNS / name
    for number in count(1):
        folder = RUNS / (name if number == 1 else f"{name}-{number}")
        if RunFolder(folder).is_vacant():
            break
        previous = folder
    return previous if resume else folder


def _sort(flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The flags that were given, as options of the data, the model and the plan."""
    flags = {"name" if key == "data" else key: value for key, value in given(flags).items()}
    data, model, plan = (
        {key: value for key, value in flags.items() if key in keys}
        for keys in (Source.model_fields, Architecture.model_fields, [*Plan.model_fields, "epochs"])
    )
    return data, model, plan
