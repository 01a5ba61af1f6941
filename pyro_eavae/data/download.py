"""Fetch a missing data set, or say which file to put where."""

import http.client
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

from pyro_eavae.errors import EavaeError

TIMEOUT_SECONDS = 30


class MissingData(EavaeError):
    """The data set is not on this machine."""


def download(fetch: Callable[[Path], object], files: list[Path], origin: str) -> None:
    """Have `fetch` fill a scratch folder, then move `files` into place: a broken download leaves nothing behind."""
    folder = files[0].parent
    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)  # torchvision sets none
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as scratch:
            fetch(Path(scratch))
            for file in files:
                next(Path(scratch).rglob(file.name)).replace(file)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        names = ", ".join(file.name for file in files)
        reason = " ".join(str(error).split())
        raise MissingData(
            f"Could not download into {folder} ({reason}). Put {names} there, from {origin}, or give another "
            "--data-root."
        ) from None
    finally:
        socket.setdefaulttimeout(usual_timeout)
