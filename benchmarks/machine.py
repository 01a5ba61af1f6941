"""What the benchmarks share: the hardware's description, and the cost of a child process."""

import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

from pyro_eavae.devices import has_bf16


def hardware(device: torch.device) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = f"{named[1] if named else platform.processor()}, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    return f"{name}, {'with' if has_bf16(device) else 'without'} bf16, torch {torch.__version__}"


def run_python(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak memory, in MB, of a Python process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed.")
    return time.perf_counter() - started, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
