"""Name runs by the settings in which they differ, and find those that differ only by seed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pyro_eavae.runs.run import Run
from pyro_eavae.training.plan import Anneal

MOST_NAMED = 4  # settings in a label
# These are in a run's name, or follow from other settings.
UNNAMED = {"model", "scale_prior", "latent_prior", "shape", "background", "own_decoder", "check_every", "own code"}


class Variant(NamedTuple):
    """One model, and its runs by their labels."""

    label: str
    runs: dict[str, Run]

    @property
    def first(self) -> Run:
        return next(iter(self.runs.values()))


def find_variants(runs: Sequence[Run]) -> list[Variant]:
    """Two runs are seeds of one model if their seeds differ and nothing else does."""
    groups: list[list[Run]] = []
    for run in runs:
        group = next((group for group in groups if all(_are_seeds(run, other) for other in group)), None)
        if group is None:
            groups.append([run])
        else:
            group.append(run)
    labels = _labels([group[0] for group in groups])
    return [
        Variant(label, {f"{label}, seed {run.settings.plan.seed}" if len(group) > 1 else label: run for run in group})
        for label, group in zip(labels, groups)
    ]


def _are_seeds(first: Run, second: Run) -> bool:
    if first.settings.plan.seed == second.settings.plan.seed or first.name != second.name:
        return False
    return _settings(first) == _settings(second) and _layout(first) == _layout(second)


def _settings(run: Run) -> dict[str, Any]:
    settings = run.settings._choices() | run.settings.own_parts
    return {key: value for key, value in settings.items() if key != "seed"}


def _layout(run: Run) -> tuple[str, list[tuple[int, ...]]]:
    """A user's parts have no settings on record, but their sizes can be seen."""
    return repr(run.vae), [tuple(weight.shape) for weight in run.vae.state_dict().values()]


def _labels(runs: Sequence[Run]) -> list[str]:
    """The model's name, then what sets it apart from others of that name, then the folder, then a number."""
    labels = [_with(run.name, _differences(run, [other for other in runs if other.name == run.name])) for run in runs]
    folders = [[run.path.resolve().name] if run.path else [] for run in runs]
    for more in (folders, [[str(number)] for number in range(1, len(runs) + 1)]):
        labels = [_with(label, words) if labels.count(label) > 1 else label for label, words in zip(labels, more)]
    return labels


def _differences(run: Run, namesakes: Sequence[Run]) -> list[str]:
    others = [_settings(other) for other in namesakes]
    words = [
        _in_words(key, value)
        for key, value in _settings(run).items()
        if key not in UNNAMED and _is_worth_naming(value, [other.get(key) for other in others])
    ]
    return words if len(words) <= MOST_NAMED else [*words[:MOST_NAMED], "…"]


def _is_worth_naming(value: Any, values: Sequence[Any]) -> bool:
    """A setting goes unnamed where it is off or, if it is never off, where it has the value that most runs have."""
    if any(each is None or each is False for each in values):
        return value is not None and value is not False
    return values.count(value) <= len(values) / 2


def _in_words(key: str, value: Any) -> str:
    if isinstance(value, Anneal):
        value = (
            f"{value.start:g}:{value.end:g}:{value.hold:g}:{value.ramp:g}" if value.start != value.end else value.end
        )
    if value is True:
        return key
    return f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"


def _with(label: str, words: Sequence[str]) -> str:
    return f"{label} ({', '.join(words)})" if words else label
