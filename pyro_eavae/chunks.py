"""How much work to do at once."""

VALUES_AT_ONCE = 2**21


def chunk_size(values_each: int, most: int | None = None) -> int:
    """How many items to take together, when each needs `values_each` numbers in memory. At least one.

    The budget keeps a chunk's tensors at 8 MB each: large enough to hide Python's cost, and near the processor's cache.
    """
    size = max(1, VALUES_AT_ONCE // max(1, values_each))
    return size if most is None else min(size, most)
