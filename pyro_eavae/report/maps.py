"""`score --maps`: a PNG file for each picture, in a folder laid out like the inputs."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from pyro_eavae.outputs import OutputFolder
from pyro_eavae.runs.run import Run
from pyro_eavae.scoring.inputs import Prepared
from pyro_eavae.scoring.maps import surprise_maps


class MapFolder:
    """`a/b.jpg` gets `a/b.png`, and the frame `c.tif[3]` gets `c[3].png`. If two would clash, all keep their suffix."""

    def __init__(self, path: Path, files: Sequence[str]) -> None:
        root = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])
        names = {file: os.path.relpath(file, root) for file in files}
        stems = {file: os.path.splitext(name)[0] for file, name in names.items()}
        are_distinct = len({stem.casefold() for stem in stems.values()}) == len(set(names.values()))
        self._stems = stems if are_distinct else names
        self._folder = OutputFolder(path, "a map of surprise", files)
        self._folder.check(map(self._name, files))

    def add(self, run: Run, items: Sequence[Prepared]) -> None:
        for item, surprise in zip(items, surprise_maps(run, items)):
            content = io.BytesIO()
            Image.fromarray(surprise).save(content, "PNG")
            self._folder.write(self._name(item.path), content.getvalue())

    def _name(self, picture: str) -> str:
        """A picture's name is its file's, and then perhaps a frame's in brackets."""
        file = picture
        while file and file not in self._stems:
            file = file.rpartition("[")[0]
        return f"{self._stems[file]}{quote(picture.removeprefix(file), safe='[] ')}.png"
