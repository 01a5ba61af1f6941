"""What the name of a folder, a file or an array says that it holds."""

import re

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
LABEL_WORDS = {"y", "label", "labels", "target", "targets", "class", "classes"}
MASK_WORDS = {"mask", "masks", "gt", "truth", "groundtruth", "seg", "segs", "segmentation", "segmentations"}
MASK_WORDS |= {"annotation", "annotations", "trimaps"}
FOLDER_MASK_WORDS = MASK_WORDS | {"label", "labels"}  # a folder called `y` or `class 1` is a class
FILLER_WORDS = {"ground", "binary", "semantic", "instance", "pixel", "fine", "set", "data", "tr", "ts", *SPLIT_WORDS}
NORMAL_WORDS = {"good", "normal", "ok", "nominal"}
RUN_TOGETHER = re.compile(r"(x|y)?(train|test|val)(x|y|set|data|images|labels|masks)?")


def words(name: str) -> list[str]:
    """`x_train`, `xTrain2` and `xtrain` all give x and train."""
    found: list[str] = []
    for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name):
        joined = RUN_TOGETHER.fullmatch(word.lower())
        found += filter(None, joined.groups()) if joined else [word.lower()]
    return found


def split_named(name: str) -> str | None:
    """The one split that a name speaks of."""
    splits = {SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def is_annotation(array: str) -> bool:
    """Whether an array of this name holds labels or masks. `unlabeled` does not."""
    return not (LABEL_WORDS | MASK_WORDS).isdisjoint(words(array))


def is_annotation_file(stem: str) -> bool:
    """`y_train` and `train_masks` are. `class_3` and `target_site` are not."""
    return (
        is_annotation(stem) and set(words(stem)) <= LABEL_WORDS | MASK_WORDS | FILLER_WORDS and not _is_numbered(stem)
    )


def is_mask_folder(folder: str) -> bool:
    """`masks`, `train_masks` and `ground_truth` are. The class `with_mask` is not."""
    said = set(words(folder))
    return bool(said & FOLDER_MASK_WORDS) and said <= FOLDER_MASK_WORDS | FILLER_WORDS and not _is_numbered(folder)


def masked_stem(stem: str) -> str | None:
    """`scan7` for `scan7_mask` or `scan7_mask_1`."""
    match = re.fullmatch(r"(.+)[_.-]([a-zA-Z]+)(?:_\d+)?", stem)
    return match[1] if match and match[2].lower() in FOLDER_MASK_WORDS else None


def _is_numbered(name: str) -> bool:
    """`label_3` is a class."""
    return re.fullmatch(r"(label|class|target)[\W_]?\d+", name.lower()) is not None
