"""One reader per file format. Each yields the frames of a file, to be decoded one at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from pyro_eavae.data.arrays import channels_last, is_stack, read_archive
from pyro_eavae.data.intensity import Range, to_unit_range
from pyro_eavae.errors import EavaeError

PIXEL_LIMIT = 64_000_000
DICOM_LIMIT = 2**30
PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")  # and no other: EPS, for one, runs a program
BITS_PER_SAMPLE, PHOTOMETRIC = 258, 262  # TIFF tags

# What to add to the path, and how to get the picture (C, H, W) in [0, 1].
Frames = Iterator[tuple[str, Callable[[], Tensor]]]


def pillow_frames(file: Path, stated: Range | None) -> Frames:
    # From a stream, since Pillow garbles a turned TIFF that it has memory-mapped by name.
    with file.open("rb") as stream, Image.open(stream, formats=PILLOW_FORMATS) as image:
        # A camera's JPEG may carry previews as further frames.
        count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        for index in range(count):
            yield f"[{index}]" if count > 1 else "", partial(_pillow_picture, file, image, index, stated)


def dicom_frames(file: Path, stated: Range | None) -> Frames:
    import pydicom.pixels  # slow to import, and most folders hold no DICOM

    if file.stat().st_size > DICOM_LIMIT:
        raise EavaeError("It is past the limit of 1 GiB for a DICOM file.")
    if pydicom.filereader.read_file_meta_info(file).TransferSyntaxUID.is_deflated:
        raise EavaeError("It is a deflated DICOM file, whose size cannot be checked. Save it uncompressed.")
    dataset = pydicom.dcmread(file)
    if "Rows" not in dataset:
        raise EavaeError("It is a DICOM file without an image.")
    _check_size(dataset.Columns, dataset.Rows)

    def picture(index: int) -> Tensor:
        pixels = pydicom.pixels.pixel_array(dataset, index=index)
        bits = None if dataset.PixelRepresentation else dataset.BitsStored  # signed pixels have no natural black
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            pixels, bits = pydicom.pixels.apply_color_lut(pixels, dataset), None
        elif not np.array_equal(rescaled := pydicom.pixels.apply_modality_lut(pixels, dataset), pixels):
            pixels = rescaled
        return to_unit_range(np.atleast_3d(pixels), stated, bits, dataset.PhotometricInterpretation == "MONOCHROME1")

    count = int(dataset.get("NumberOfFrames") or 1)
    if count * dataset.Rows * dataset.Columns > DICOM_LIMIT or count > file.stat().st_size:
        raise EavaeError(f"It declares {count:,} frames, more than the file or the limit of 2³⁰ pixels can hold.")
    for index in range(count):
        yield f"[{index}]" if count > 1 else "", partial(picture, index)


def npy_frames(file: Path, stated: Range | None) -> Frames:
    return array_frames(np.lib.format.open_memmap(file, mode="r"), stated)


def npz_frames(file: Path, stated: Range | None) -> Frames:
    arrays = {key: array for key, array in read_archive(file).items() if array.ndim > 1 and "label" not in key}
    stack_lengths = {len(array) for array in arrays.values() if is_stack(array)}  # a table this long describes a stack
    arrays = {key: array for key, array in arrays.items() if array.ndim > 2 or len(array) not in stack_lengths}
    for key, array in arrays.items():
        for index, picture in array_frames(array, stated):
            yield (f"[{key}]" if len(arrays) > 1 else "") + index, picture


def array_frames(array: np.ndarray, stated: Range | None) -> Frames:
    def picture(pixels: np.ndarray) -> Tensor:
        pixels = channels_last(pixels[None])[0]
        _check_size(pixels.shape[1], pixels.shape[0])
        return to_unit_range(pixels, stated)

    if is_stack(array) and array.size:
        yield from ((f"[{index}]", partial(picture, pixels)) for index, pixels in enumerate(array))
    else:
        yield "", partial(picture, array)


READERS: dict[str, Callable[[Path, Range | None], Frames]] = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp"), pillow_frames),
    **dict.fromkeys((".dcm", ".dicom"), dicom_frames),
    ".npy": npy_frames,
    ".npz": npz_frames,
}


def _check_size(width: int, height: int) -> None:
    if width * height > PIXEL_LIMIT:
        raise EavaeError(f"It is {width}×{height}, past the limit of {PIXEL_LIMIT // 10**6} megapixels.")


def _pillow_picture(file: Path, image: Image.Image, index: int, stated: Range | None) -> Tensor:
    image.seek(index)
    _check_size(*image.size)
    tags = getattr(image, "tag_v2", {})
    is_deep_colour = image.mode in ("RGB", "RGBA") and any(
        ";16" in str(tile.args) for tile in getattr(image, "tile", [])
    )
    pixels = _pixels(image)
    if is_deep_colour and image.format != "BMP":  # BMP's ";16" is 16 bits for all three channels
        pixels = pixels.astype("u2") << 8 | _low_bytes(file, index)
    is_inverted = tags.get(PHOTOMETRIC) == 0 and pixels.itemsize > 1  # Pillow inverts only up to 8 bits
    return to_unit_range(pixels, stated, 12 if tags.get(BITS_PER_SAMPLE) == (12,) else None, is_inverted)


def _pixels(image: Image.Image) -> np.ndarray:
    if image.getexif().get(Image.ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    # Deep and float grey stay as they are: `convert` would clip them to 8 bits.
    is_plain = image.mode in ("1", "L", "LA", "RGB", "RGBA") and "transparency" not in image.info
    return np.atleast_3d(np.asarray(image if is_plain or image.mode[0] in "IF" else image.convert("RGBA")))


def _low_bytes(file: Path, index: int) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour. Read with the other byte order, it keeps the low one."""

    def swapped(mode: str) -> str:
        return "RGBA" if mode == "LA;16B" else mode[:-1] + ("L" if mode.endswith("B") else "B")

    with Image.open(file, formats=PILLOW_FORMATS) as image:
        image.seek(index)
        # Grey with alpha has no other byte order, but its four bytes can be read as they lie.
        channels = [1, 1, 1, 3] if image.tile[0].args == "LA;16B" else slice(None)
        image.tile = [
            tile._replace(args=swapped(args) if isinstance(args, str) else (swapped(args[0]), *args[1:]))
            for tile in image.tile
            if (args := tile.args)
        ]
        return _pixels(image)[..., channels]
