"""DICOM files, in the units of their modality."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.pixels import apply_color_lut, get_decoder, pixel_array

from pyro_eavae.data.dicom_codecs import plugin_for
from pyro_eavae.data.frames import Frame, Layout, Stack
from pyro_eavae.errors import EavaeError

DICOM_LIMIT = 2**30
PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
SYNTAX_BY_ENCODING = {  # by whether the VR is implicit, and whether it is little-endian
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


def dicom_stacks(file: Path, _channels: int | None) -> Iterator[Stack]:
    dataset = read_dataset(file)
    count = int(dataset.get("NumberOfFrames") or 1)
    if count * dataset.Rows * dataset.Columns > DICOM_LIMIT or count > file.stat().st_size:
        raise EavaeError(f"It declares {count:,} frames, more than the file or the limit of 2³⁰ pixels can hold.")
    sizes = {"Q": count, "Y": dataset.Rows, "X": dataset.Columns, "S": dataset.SamplesPerPixel}
    sizes = {axis: size for axis, size in sizes.items() if size != 1 or axis in "YX"}
    yield Stack(Layout(tuple(sizes.values()), "".join(sizes)), partial(_frame, dataset))


def read_dataset(file: Path) -> Dataset:
    """A data set whose pixels can be decoded. Old scanners write neither a preamble nor a transfer syntax."""
    if file.stat().st_size > DICOM_LIMIT:
        raise EavaeError("It is past the limit of 1 GiB for a DICOM file.")
    with file.open("rb") as stream:
        if uid.DeflatedExplicitVRLittleEndian.encode() in stream.read(2**12):
            raise EavaeError("It is a deflated DICOM file, whose size cannot be checked. Save it uncompressed.")
    dataset = pydicom.dcmread(file, force=True)
    if "Rows" not in dataset and "SOPClassUID" not in dataset and not dataset.preamble:
        raise ValueError("not DICOM")
    if "Rows" not in dataset or not any(keyword in dataset for keyword in PIXEL_KEYWORDS):
        raise EavaeError("It is a DICOM file without an image, or one that is cut off.")
    if not dataset.file_meta.get("TransferSyntaxUID"):
        dataset.file_meta.TransferSyntaxUID = SYNTAX_BY_ENCODING[dataset.original_encoding]  # type: ignore[index]
    try:
        get_decoder(syntax := dataset.file_meta.TransferSyntaxUID)
    except NotImplementedError:
        raise EavaeError(f"Its compression, {syntax.name}, cannot be read. Save it uncompressed.") from None
    return dataset


def _frame(dataset: Dataset, number: int) -> Frame:
    stored = pixel_array(dataset, index=number, decoding_plugin=plugin_for(dataset.file_meta.TransferSyntaxUID))
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return Frame.of(apply_color_lut(stored, dataset)[..., :3].transpose(2, 0, 1))
    stored = np.atleast_3d(stored).transpose(2, 0, 1).astype(stored.dtype.newbyteorder("="))
    frame = Frame(
        stored,
        white=2**dataset.BitsStored - 1 if stored.dtype.kind == "u" else None,  # signed pixels have no natural black
        has_units=dataset.get("Modality") == "CT" and len(stored) == 1 and dataset.BitsAllocated > 8,
        is_inverted=dataset.PhotometricInterpretation == "MONOCHROME1",
        padding=_padding(dataset, stored),
    )
    return _in_modality_units(frame, dataset, transformation_of(dataset, number)) if len(stored) == 1 else frame


def transformation_of(dataset: Dataset, number: int) -> Dataset:
    """What holds a frame's rescale. An enhanced file keeps it in functional groups, for each frame or for all."""
    own = list(dataset.get("PerFrameFunctionalGroupsSequence") or [])[number : number + 1]
    for group in [*own, *(dataset.get("SharedFunctionalGroupsSequence") or [])]:
        if sequence := group.get("PixelValueTransformationSequence"):
            return sequence[0]
    return dataset


def rescale_of(dataset: Dataset, holder: Dataset) -> tuple[float, float]:
    slope = float(holder.get("RescaleSlope") or dataset.get("DoseGridScaling") or 1)
    return slope, float(holder.get("RescaleIntercept") or 0)


def _in_modality_units(frame: Frame, dataset: Dataset, holder: Dataset) -> Frame:
    if tables := holder.get("ModalityLUTSequence"):
        _, first, bits = tables[0].LUTDescriptor
        table = tables[0].LUTData
        if isinstance(table, bytes):
            table = np.frombuffer(table, "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2")
        pixels = np.asarray(table, "u2").take(frame.pixels.astype("i8") - first, mode="clip")
        return replace(frame, pixels=pixels, white=2**bits - 1)
    slope, intercept = rescale_of(dataset, holder)
    if (slope, intercept) == (1, 0):
        return frame
    # Under a smaller slope the values can never reach the stored depth's white, and the picture would be dark.
    white = frame.white if slope >= 1 else None
    return replace(frame, pixels=frame.pixels.astype("f8") * slope + intercept, white=white, has_units=True)


def _padding(dataset: Dataset, stored: np.ndarray) -> np.ndarray | None:
    """Where the stored values are the mark for "outside the scanned field"."""
    prefix = {"f4": "Float", "f8": "DoubleFloat"}.get(stored.dtype.str[1:], "")
    mark, limit = (dataset.get(f"{prefix}PixelPadding{name}") for name in ("Value", "RangeLimit"))
    if mark is None or len(stored) > 1:
        return None
    bounds = np.array([mark, mark if limit is None else limit])
    if stored.dtype.kind in "iu":  # writers mix up the signed and the unsigned form of these 16 bits
        bounds = bounds.astype(f"{stored.dtype.kind}2")
    return np.isnan(stored) if np.isnan(bounds).any() else (stored >= bounds.min()) & (stored <= bounds.max())
