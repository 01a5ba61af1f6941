"""Progress bars that suit a log file as well as a terminal."""

import sys
from typing import Any

from tqdm.auto import tqdm

PAUSE_IN_A_TERMINAL, PAUSE_IN_A_FILE = 0.2, 10  # seconds between updates. A file keeps every one


def progress_bar(*arguments: Any, **options: Any) -> tqdm:
    pause = PAUSE_IN_A_TERMINAL if sys.stderr.isatty() else PAUSE_IN_A_FILE
    return tqdm(*arguments, mininterval=pause, **options)
