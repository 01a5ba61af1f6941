"""When a patch model's false-alarm rate cannot be promised for a picture's size."""

from collections.abc import Iterator, Sequence

from pyro_eavae.scoring.detector import Detector

SINGLE_PATCHES = (
    "This run was calibrated on single patches, and a picture's score is the mean of many. Its p-values are therefore "
    "too high, and it flags too little. Go by outlier_score, or train with --patches on 100 or more pictures."
)
ONE_SIZE = (
    "This run was calibrated on pictures of one size, that of its training pictures. The false-alarm rate holds only "
    "for that size: smaller crops are flagged too often. Train again to calibrate every size."
)
LARGER = (
    "Some pictures are larger than the held-out ones that calibrate them. The false-alarm rate does not hold at "
    "that size, and they are usually flagged too seldom. Go by outlier_score, or cut them to the training size."
)
THINNED = (
    "This run's pictures are so large that it was calibrated on patches that lie far apart. The false-alarm rate may "
    "not hold for smaller crops, which can be flagged too often. Train on crops of the size that you score."
)
MUCH_LARGER = 1.5  # times the patches


def doubts(detector: Detector, counts: Sequence[int]) -> Iterator[str]:
    """Warnings for pictures of so many patches each."""
    if detector.crops is None:
        if detector.on_pictures:
            yield ONE_SIZE
        elif max(counts) > 1:
            yield SINGLE_PATCHES
        return
    largest = int(detector.crops.patches[-1])
    if max(counts) >= MUCH_LARGER * largest:
        yield LARGER
    if detector.crops.are_thinned and any(1 < count < largest for count in counts):
        yield THINNED
