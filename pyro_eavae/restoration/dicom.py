"""Write restored pixels as a DICOM file that is derived from the original, and cannot be taken for it."""

from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import set_pixel_data

from pyro_eavae.data.dicom import read_dataset, rescale_of, transformation_of

DESCRIPTION = "Restored by pyro-eavae. Not for diagnosis."
OF_THE_OLD_PIXELS = ("SmallestImagePixelValue", "LargestImagePixelValue", "IconImageSequence", "ExtendedOffsetTable")


def write_dicom(path: Path, original: Path, values: np.ndarray) -> None:
    """`values` (F, C, H, W) are in the units of the modality, as they were read. All other tags are kept."""
    dataset = read_dataset(original)
    holders = [transformation_of(dataset, number) for number in range(len(values))]
    has_table = bool(holders[0].get("ModalityLUTSequence"))
    if values.shape[1] == 1 and not has_table:
        slope, intercept = np.transpose([rescale_of(dataset, holder) for holder in holders])
        values = _as_stored(dataset, (values - intercept[:, None, None, None]) / slope[:, None, None, None])
    for holder in holders:
        holder.pop("ModalityLUTSequence", None)  # it has been applied
    _mark_as_derived(dataset)
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    _set_pixels(dataset, values, keeps_its_bits=not has_table and dataset.PhotometricInterpretation != "PALETTE COLOR")
    fresh = Dataset({element.tag: element for element in dataset})  # free of the byte order that it was read in
    fresh.file_meta = dataset.file_meta
    fresh.save_as(path, enforce_file_format=True)


def _as_stored(dataset: Dataset, values: np.ndarray) -> np.ndarray:
    size = max(1, dataset.BitsAllocated // 8)
    if "PixelData" not in dataset:
        return values.astype(f"<f{size}")
    is_signed = bool(dataset.PixelRepresentation)
    lowest = -(2 ** (dataset.BitsStored - 1)) if is_signed else 0
    values = np.nan_to_num(values).round().clip(lowest, lowest + 2**dataset.BitsStored - 1)
    return values.astype(f"<{'i' if is_signed else 'u'}{size}")


def _set_pixels(dataset: Dataset, values: np.ndarray, keeps_its_bits: bool) -> None:
    is_grey = values.shape[1] == 1
    frames = values[:, 0] if is_grey else values.transpose(0, 2, 3, 1)
    if values.dtype.kind == "f":
        dataset["FloatPixelData" if values.itemsize == 4 else "DoubleFloatPixelData"].value = frames.tobytes()
    elif values.itemsize > 2:  # past what pydicom sets
        dataset.add_new("PixelData", "OW", frames.tobytes())
    else:
        colours = dataset.PhotometricInterpretation if is_grey else "RGB"
        bits = dataset.BitsStored if keeps_its_bits else 8 * values.itemsize
        set_pixel_data(dataset, frames if len(frames) > 1 else frames[0], colours, bits, generate_instance_uid=False)


def _mark_as_derived(dataset: Dataset) -> None:
    """The new identifiers follow from the old, so that the slices of a series stay together."""
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID"):
        old = dataset.get(keyword)
        setattr(dataset, keyword, uid.generate_uid(entropy_srcs=[str(old), DESCRIPTION] if old else None))
    dataset.SOPClassUID = dataset.get("SOPClassUID") or uid.SecondaryCaptureImageStorage
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    dataset.ImageType = ["DERIVED", "SECONDARY", *np.atleast_1d(dataset.get("ImageType") or []).tolist()[2:]]
    dataset.DerivationDescription = DESCRIPTION
    for keyword in (*OF_THE_OLD_PIXELS, "ExtendedOffsetTableLengths"):
        dataset.pop(keyword, None)
