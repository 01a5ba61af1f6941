"""Which runs are seeds of one model, which can be compared, and what to call them."""

from collections.abc import Sequence
from typing import Any

from pyro_eavae.batching import Images, subsample_batches
from pyro_eavae.data.dataset import SPLITS
from pyro_eavae.errors import UsageError
from pyro_eavae.results import column_moments
from pyro_eavae.runs.manifest import differences
from pyro_eavae.runs.run import Run
from pyro_eavae.training.plan import Anneal

Variants = dict[str, dict[str, Run]]  # by the label of each model, its runs by their labels

COMPARED_ROWS = 4096
ROUNDING = 1e-3  # of the data's sd: two machines fit a whitening alike only so far
MOST_NAMED = 4  # settings in a label
# These are in a run's name, or follow from other settings.
UNNAMED = {"model", "scale_prior", "latent_prior", "shape", "background", "own_decoder", "own parts"}
UNNAMED |= {"check_every", "data_schema", "data covariates' checksum", "learns_named_scale", "is_smooth"}


def find_variants(runs: Run | Sequence[Run]) -> Variants:
    """Two runs are seeds of one variant if their seeds differ and nothing else does, their given names included."""
    groups: list[list[Run]] = []
    for run in [runs] if isinstance(runs, Run) else runs:
        if group := next((group for group in groups if all(_are_seeds(run, other) for other in group)), None):
            group.append(run)
        else:
            groups.append([run])
    labels = _labels([group[0] for group in groups])
    return {label: label_seeds(label, group) for label, group in zip(labels, groups)}


def runs_of(variants: Variants) -> dict[str, Run]:
    """All their runs, by label."""
    if not variants:
        raise UsageError("Give at least one run.")
    return {label: run for runs in variants.values() for label, run in runs.items()}


def label_seeds(label: str, runs: Sequence[Run]) -> dict[str, Run]:
    """The runs of one variant, by label. A repeated seed would make the spread between seeds look too small."""
    seeds = [run.settings.plan.seed for run in runs]
    if not runs or len(set(seeds)) < len(seeds):
        raise UsageError(f"The variant {label!r} needs one run for each seed, and its runs have the seeds {seeds}.")
    return {f"{label}, seed {seed}" if len(runs) > 1 else label: run for seed, run in zip(seeds, runs)}


def why_incomparable(first: Run, second: Run) -> str | None:
    """Why the log p(x) of two runs say nothing about which is the better model, or None if they do."""
    if first.vae.queries.measure != second.vae.queries.measure:
        return f"their likelihoods have different units: {first.vae.queries.measure} and {second.vae.queries.measure}"
    one, other = first.load_data(), second.load_data()
    if one.columns != other.columns and one.schema.columns and other.schema.columns:
        return "their tables have other columns, or have them in another order"
    for split in SPLITS if one is not other else ():
        if not _are_same(getattr(one, split), getattr(other, split)):
            return f"their data differs in the {split} split, or was prepared differently"
    return None


def _are_same(first: Images, second: Images) -> bool:
    """Each column of a table is held to its own sd, so that a large one hides no change in a small one."""
    if first.shape != second.shape:
        return False
    sd = column_moments(first)[1]
    tolerance = ROUNDING * (sd if sd.dim() == 1 else sd.median())
    pairs = zip(*(subsample_batches(each, COMPARED_ROWS) for each in (first, second)))
    return not any((((a - b).abs() > tolerance) | (a.isnan() != b.isnan())).any() for a, b in pairs)


def _are_seeds(first: Run, second: Run) -> bool:
    if first.settings.plan.seed == second.settings.plan.seed or first.name != second.name:
        return False
    # No setting records a user's code, or the weights that it came with. A sweep trains copies of the same.
    is_swept = first.settings.variant and first.path and second.path and first.path.parent == second.path.parent
    if first.settings.own_parts and not is_swept:
        return False
    return not (differences(_settings(first), _settings(second)) or why_incomparable(first, second))


def _settings(run: Run) -> dict[str, Any]:
    settings = run.settings.defining_settings() | run.settings.own_parts
    return {key: value for key, value in settings.items() if key != "seed"}


def _labels(runs: Sequence[Run]) -> list[str]:
    """The model's name, then what sets it apart from others of that name, then the folder, then a number."""
    labels = [_with(run.name, _differences(run, [other for other in runs if other.name == run.name])) for run in runs]
    folders = [[run.path.resolve().name] if run.path else [] for run in runs]
    for more in (folders, [[str(number)] for number in range(1, len(runs) + 1)]):
        labels = [_with(label, words) if labels.count(label) > 1 else label for label, words in zip(labels, more)]
    return labels


def _differences(run: Run, namesakes: Sequence[Run]) -> list[str]:
    """The settings in which they differ, but for those that are off in this run."""
    others = [_settings(other) for other in namesakes]
    differing = {key: value for key, value in _settings(run).items() if any(each.get(key) != value for each in others)}
    are_on = {key: value for key, value in differing.items() if value is not None and value is not False}
    words = [_in_words(key, value) for key, value in are_on.items() if key not in UNNAMED]
    return words if len(words) <= MOST_NAMED else [*words[:MOST_NAMED], "…"]


def _in_words(key: str, value: Any) -> str:
    if isinstance(value, Anneal):
        value = value.end if value.start == value.end else ":".join(f"{number:g}" for _, number in value)
    if value is True:
        return key
    return f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"


def _with(label: str, words: Sequence[str]) -> str:
    return f"{label} ({', '.join(words)})" if words else label
