"""From options by name to a trained run: what `svi` and `sweep` do for each run, and `svi` for a model and its twin."""

import inspect
from concurrent.futures.process import BrokenProcessPool
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import torch

from pyro_eavae.api.build import build
from pyro_eavae.api.fit import fit
from pyro_eavae.data.dataset import Data, Source
from pyro_eavae.data.sources import NAMED, describe_source, gives_patches, is_a_path, load_source, relocated
from pyro_eavae.devices import pick_device
from pyro_eavae.distributions.helpers import deep_copy
from pyro_eavae.errors import UsageError, warn
from pyro_eavae.models.config import Architecture
from pyro_eavae.models.eavae import EAVAE
from pyro_eavae.models.parts import has_sigma
from pyro_eavae.models.priors import PriorSpec, parse_prior, split_name
from pyro_eavae.runs import workers
from pyro_eavae.runs.directory import COMMAND, Command
from pyro_eavae.runs.folder import Provenance, RunFolder
from pyro_eavae.runs.manifest import USUAL_LOSS, Manifest, differences
from pyro_eavae.runs.resume import inherited_state
from pyro_eavae.runs.run import Run, load, reload_data, saved_model
from pyro_eavae.settings import given
from pyro_eavae.threads import at_most
from pyro_eavae.training import distributed
from pyro_eavae.training.presets import PATCH_OPTIONS

Options = dict[str, Any]
PRIORS = ("scale_prior", "latent_prior")
OF_THE_DATA = {"data", *Source.model_fields}
OF_THE_MODEL = set(inspect.signature(build).parameters) - {"data", "seed"}
OF_THE_SCALE = {"scale_prior", "scale_guide", "scales", "scale_branch", "reads_contrast", "beta_s"}


def make_model(data: Data, options: Options) -> tuple[EAVAE, Options]:
    """The model that the options of `build` describe, or that of the run `init`; and the options left for `fit`."""
    of_model = {name: value for name, value in options.items() if name in OF_THE_MODEL}
    of_fit = {name: value for name, value in options.items() if name not in (*OF_THE_MODEL, "init")}
    if "init" not in options:
        # Each run trains its own copy of a user's modules.
        return build(data=data, seed=options.get("seed", 0), **deep_copy(of_model)), of_fit
    parent = load(options["init"])
    if listed := _model_differences(parent.settings.architecture, of_model):
        raise UsageError(f"--init keeps the model of {parent.path}, whose {listed}.")
    if parent.settings.loss != USUAL_LOSS and "loss" not in options:
        warn(f"{parent.path} was trained with {parent.settings.loss}, and this run takes {USUAL_LOSS}.")
    return parent.vae, {"detector": parent.settings.has_detector} | of_fit


def train_one(data: Data, out: Path, options: Options, as_saved: bool = False) -> Run:
    """Start the run in `out`, or finish it. `as_saved` takes its model and settings from the folder."""
    if as_saved:
        run = RunFolder(out).in_training().read_provenance()
        vae, options = saved_model(run.settings), {"detector": run.settings.has_detector} | options
        vae.provenance = run._replace(path=out.resolve())
    else:
        vae, options = make_model(data, options)
    return fit(vae, data, out=out, resume=True, **options)


def finish_command(out: Path, again: Options, twin: bool, device: str) -> list[Run]:
    """Finish the command that `svi` has recorded in `out`, and return its run, followed by any twin.

    `again` are the options of this call, which must agree with the recorded ones. `twin` adds a twin if there is none.
    """
    folder = RunFolder(out)
    is_replacing = folder.successor.is_begun
    target, twin_target = (each.successor if is_replacing else each for each in (folder, folder.twin))
    command = distributed.on_rank_zero(lambda: _command_of(target, twin_target, again, twin))
    as_saved, twin_as_saved = distributed.on_rank_zero(lambda: (target.has_weights, twin_target.has_weights))
    places = [folder, folder.twin] if command.twin else [folder]
    for place in places:
        place.require_no_foreign_files()
    recorded = _without(from_flags(command.options), OF_THE_DATA)
    twins = twin_options(recorded) if command.twin else {}  # before any data is read, since it may refuse
    if as_saved:
        data = _saved_data(target.read_provenance(), from_flags(again), out)
    else:
        with chdir(command.working_folder):
            data = data_for(command.options | again)

    options = _without(again, {*OF_THE_DATA, *OF_THE_MODEL, "init"}) if as_saved else recorded
    model = partial(train_one, data, target.path, options | {"device": device}, as_saved)
    options = ({} if twin_as_saved else twins) | {"device": device}
    its_twin = partial(train_one, data, twin_target.path.absolute(), options, twin_as_saved)
    runs = _side_by_side(model, its_twin, twin_target, device) if command.twin else [model()]
    for run, place in reversed(list(zip(runs, places))):  # the twin first: an old one must not lie beside a new model
        if is_replacing:
            distributed.on_rank_zero(place.promote_successor)
        run.path = place.path
    return runs


def from_flags(flags: Options) -> Options:
    """Options as the command line gives them, made into those of `build` and `fit`."""
    options = dict(flags)
    for name in flags.keys() & PRIORS:
        options[name] = parse_prior(flags[name]) if isinstance(flags[name], str) else PriorSpec(**flags[name]).create()
    if isinstance(flags.get("hidden"), str):
        options["hidden"] = flags["hidden"].split(",")
    if flags.get("fading") == 0 and "model" in flags and "init" not in flags:
        options["reads_contrast"] = False
    return options


def twin_options(options: Options) -> Options:
    """Those of the plain VAE that has the same settings, but for those about the scale."""
    if "init" in options or split_name(options["model"])[0] == "vae":
        raise UsageError("--twin needs an EA-VAE as --model, and cannot go with --init.")
    return without_scale(options) | {"model": f"vae-{split_name(options['model'])[1]}", "twin_of": options["model"]}


def without_scale(options: Options) -> Options:
    learned = "z" if options.get("learn_prior") in ("z", "both") else None
    return given(_without(options, OF_THE_SCALE) | {"learn_prior": learned})


def data_for(flags: Options) -> Data:
    """The data that a command's options describe. After `init`, they default to those of that run."""
    options = _of_the_data(flags)
    if "init" not in flags:
        split_name(flags.get("model", ""))  # a wrong name is refused before any data is read
        return load_source(source_for(flags.get("preset", "quick"), **options))
    parent = RunFolder(flags["init"]).in_use().read_provenance()
    if not parent.settings.is_finished:
        raise UsageError(f"{flags['init']} is unfinished. Finish it first, with `svi --resume --out {flags['init']}`.")
    if "name" not in options and parent.settings.data.source is None:
        return reload_data(parent)
    data = load_source(_source_after(parent, options), inherited_state(parent, options.get("root")))
    if (kind := data.preparation.kind) != parent.preparation.kind:
        raise UsageError(f"{flags['init']} was trained on {parent.preparation.kind}, and this data is {kind}.")
    return data


def source_for(preset: str, name: str = f"{NAMED}photos", root: str | None = None, **options: Any) -> Source:
    """The data, cut as the preset wants it unless the options say otherwise."""
    source = describe_source(name, root, **options)
    usual = dict(PATCH_OPTIONS.get(preset, {})) if gives_patches(source) else {}
    if source.name == "photos":  # eight pictures do not hold more distinct patches
        usual.pop("patch_count", None)
    return describe_source(name, root, **usual | given(options))


def _side_by_side(model: partial[Run], twin: partial[Run], twin_folder: RunFolder, device: str) -> list[Run]:
    """The model trains here, where its progress shows, while a worker trains the twin. GPUs train one at a time."""
    if joblib.cpu_count() == 1 or distributed.world_size() > 1 or pick_device(device).type != "cpu":
        return [model(), twin()]
    threads = max(1, torch.get_num_threads() // 2)  # also when one has finished, so that resuming stays exact
    calls = {} if twin_folder.is_finished() else {"twin": partial(_on_threads, threads, twin)}
    with suppress(BrokenProcessPool), workers.started(calls, jobs=2) as outcomes:
        run = _on_threads(threads, model)
        list(outcomes)
    return [run, _on_threads(threads, twin)]  # this loads it; or, if the worker failed, finishes it or raises why


def _on_threads(count: int, train: partial[Run]) -> Run:
    with at_most(count):
        return train()


def _command_of(target: RunFolder, twin_target: RunFolder, again: Options, twin: bool) -> Command:
    """The recorded command, with a twin if one is now asked for. A run that `svi` did not start has none on record."""
    is_recorded = target.has(COMMAND)
    command = target.read_command() if is_recorded else Command({} if target.has_weights else again)
    recorded = command.options | {"root": again.get("root")}
    if not target.has_weights and (others := [name for name, value in again.items() if recorded.get(name) != value]):
        raise UsageError(f"The run in {target.path} was begun with another {others[0]}. Leave out --resume.")
    if twin and not command.twin:
        command = command._replace(options=command.options or _as_flags(target.read_manifest()), twin=True)
        twin_options(command.options)  # it refuses a run that can have no twin
        may_be_its_own = twin_target.is_begun and not is_recorded  # an earlier release may have begun it
        if not (may_be_its_own or twin_target.is_vacant()):
            raise UsageError(f"{twin_target.path} is not this run's twin. Move it away, and repeat the command.")
        target.write_command(command)
    return command


def _as_flags(saved: Manifest) -> Options:
    """The options that give a run's model and plan."""
    if saved.own_parts or saved.parent or saved.loss != USUAL_LOSS:
        raise UsageError("--twin cannot go with a run that has a parent, a loss or parts of your own.")
    if saved.architecture.preset == "paper":  # its twins have KL weights of their own, which the plan would override
        raise UsageError(f"Train this run's twin by itself, with --preset paper --twin-of {saved.architecture.model}.")
    flags = saved.architecture.model_dump(include=OF_THE_MODEL) | saved.plan.model_dump()
    return given(flags if has_sigma(flags["likelihood"]) else _without(flags, {"sigma", "learn_sigma"}))


def _saved_data(run: Provenance, options: Options, out: Path) -> Data:
    """A stopped run's data. Options that are given again must agree with its settings, but the data may have moved."""
    saved, of_data = run.settings, _of_the_data(options)
    of_model = {name: value for name, value in options.items() if name in Architecture.model_fields}
    if listed := _model_differences(saved.architecture, of_model):
        raise UsageError(f"The run in {out} has other settings: {listed}. Give another --out.")
    if "init" in options and saved.parent and saved.parent.path != options["init"]:
        raise UsageError(f"The run in {out} went on from {saved.parent.path}. Leave out --init, or give another --out.")
    if of_data.keys() - {"root"}:
        record = saved.data.model_copy(update={"source": _source_with(saved.data.source, of_data)})
        run = run._replace(settings=saved.model_copy(update={"data": record}))
        saved.require_same(run.settings, out)
    return reload_data(run, of_data.get("root"))


def _source_after(parent: Provenance, options: Options) -> Source:
    """The parent's data, or new data that is cut, scaled and grouped as the parent's was."""
    source, shape = parent.settings.data.source, parent.settings.architecture.shape
    if source and "name" not in options:
        return _source_with(source, options)
    new = describe_source(options["name"], options.get("root"))
    usual: Options = {}
    if parent.preparation.kind != "vectors":
        usual = {"size": shape[-1], "colour": {1: False, 3: True}.get(shape[0])}
    if source:
        usual |= {name: getattr(source, name) for name in ("intensity_range", "out_of_range", "patch_count")}
        usual["group_by"] = source.group_by if is_a_path(new) else None
    if parent.preparation.kind == "patches":
        usual["patches"] = not gives_patches(new)
    return describe_source(**usual | options)


def _source_with(saved: Source | None, options: Options) -> Source:
    if saved is None:
        raise UsageError("This run was trained on tensors, so it takes no options for its data.")
    fields = dict(relocated(saved, options.get("root"))) | _without(options, {"root"})
    return describe_source(**fields) if "name" in options else Source.checked(**fields)


def _model_differences(saved: Architecture, options: Options) -> str:
    options = options | {name: PriorSpec.of(options[name]) for name in PRIORS if name in options}
    if "model" in options:
        options["model"] = "-".join(split_name(options["model"]))
    return differences(dict(saved), dict(Architecture.checked(**dict(saved) | options)))


def _of_the_data(flags: Options) -> Options:
    return {"name" if key == "data" else key: value for key, value in flags.items() if key in OF_THE_DATA}


def _without(options: Options, names: set[str]) -> Options:
    return {name: value for name, value in options.items() if name not in names}
