"""DICOM files. They are read in the units of their modality, and written as derived images (PS3.3, C.7.6.1)."""

import hashlib
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from pydicom import DataElement, Dataset, uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, get_decoder, pack_bits, pixel_array
from pydicom.pixels.decoders.base import DecodeRunner
from scipy.spatial import KDTree

from pyro_eavae.data.formats.frames import Frame, Layout, Metadata, Revision, Stack
from pyro_eavae.data.formats.metadata import is_plain
from pyro_eavae.errors import EavaeError

DICOM_LIMIT = 2**30  # of bytes, and of pixels
PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
WORD_BYTES = {"OW": 2, "OF": 4, "OL": 4, "OD": 8, "OV": 8}
PLUGIN = "pyro-eavae"
JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
JPEG_2000 = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
MAYBE_LOSSY = (uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)
# These describe the old pixels, or the old instance: its creation, its signatures and its place in a concatenation.
OF_THE_OLD_IMAGE = re.compile(
    "(Smallest|Largest).*PixelValue.*|ExtendedOffsetTable.*|Instance(Creat|Coercion).*|SOP(InstanceStatus|Authoriz).*"
    "|.*Concatenation.*|(IconImage|Histogram|DigitalSignatures|MACParameters|EncryptedAttributes)Sequence"
)
TABLES = re.compile(".*(LUT|LookupTable)Data|ICCProfile")  # the only binary values that are carried
OVERLAY_GROUPS = range(0x6000, 0x6020, 2)
GEOMETRY = re.compile("(Imager)?PixelSpacing|SliceThickness|SpacingBetweenSlices|FrameTime|Image.*Patient")
SERIES_NUMBER_OFFSET = 1000
LONGEST_DESCRIPTION = 64
MM_PER_INCH = 25.4


def read(file: Path, _channels: int | None) -> Iterator[Stack]:
    dataset = _read_dataset(file)
    count = int(dataset.get("NumberOfFrames") or 1)
    if count * dataset.Rows * dataset.Columns > DICOM_LIMIT or count > len(dataset[_pixel_keyword(dataset)].value):
        raise EavaeError(f"It declares {count:,} frames, more than the file or the limit of 2³⁰ pixels can hold.")
    layout = Layout.interleaved(count, dataset.SamplesPerPixel, dataset.Rows, dataset.Columns)
    yield Stack(layout, partial(_frame, dataset))


def write(path: Path, revision: Revision) -> None:
    """The pixels go back through the file's rescale, table or palette, so every attribute still holds."""
    dataset = _read_dataset(revision.original)
    stored = np.stack([_encode(dataset, number, frame) for number, frame in enumerate(revision.stacks[0].frames())])
    content = pack_bits(stored.ravel()) if dataset.BitsAllocated == 1 else stored.transpose(0, 2, 3, 1).tobytes()
    keyword = _pixel_keyword(dataset)
    _record_lossy_compression(dataset, ratio=len(content) / len(dataset[keyword].value))
    _mark_as_derived(dataset, hashlib.sha256(content).hexdigest(), revision.recipe)
    dataset.walk(_drop_unless_carried)
    derived = Dataset(dict(dataset.items()))  # free of the encoding that it was read in
    derived.pop(keyword, None)
    setattr(derived, keyword, content)
    if dataset.SamplesPerPixel == 3:
        derived.PhotometricInterpretation, derived.PlanarConfiguration = "RGB", 0
    derived.ensure_file_meta()
    derived.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    derived.save_as(path, enforce_file_format=True)


def metadata(file: Path) -> Metadata:
    """The geometry alone: a TIFF is no place for who the patient is."""
    dataset = _read_dataset(file)
    found = [element for element in dataset.iterall() if GEOMETRY.fullmatch(element.keyword) and not element.is_empty]
    notes = {element.keyword: np.array(element.value, float).tolist() for element in reversed(found)}
    rows, columns = notes.get("PixelSpacing") or notes.get("ImagerPixelSpacing") or (0, 0)
    dpi = (MM_PER_INCH / columns, MM_PER_INCH / rows) if rows and columns else None
    return Metadata(notes, dpi, icc_profile=dataset.get("ICCProfile"))


def _read_dataset(file: Path) -> Dataset:
    """A data set whose pixels can be decoded. Old scanners write neither a preamble nor a transfer syntax."""
    if file.stat().st_size > DICOM_LIMIT or _inflates_past_the_limit(file):
        raise EavaeError("It is past the limit of 1 GiB for a DICOM file.")
    dataset = pydicom.dcmread(file, force=True)
    if "Rows" not in dataset and "SOPClassUID" not in dataset and not dataset.preamble:
        raise ValueError("not DICOM")
    if "Rows" not in dataset or not _pixel_keyword(dataset):
        raise EavaeError("It is a DICOM file without an image, or one that is cut off.")
    if not dataset.original_encoding[1]:
        _make_little_endian(dataset)
    if not (syntax := dataset.file_meta.get("TransferSyntaxUID")):
        syntax = dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    try:
        get_decoder(syntax)
    except NotImplementedError:
        raise EavaeError(f"Its compression, {syntax.name}, cannot be read. Save it uncompressed.") from None
    return dataset


def _inflates_past_the_limit(file: Path) -> bool:
    """pydicom inflates a deflated file whole, however large it becomes."""
    with file.open("rb") as stream:
        pydicom.filereader.read_preamble(stream, force=True)
        meta = pydicom.filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
        if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
            return False
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while size <= DICOM_LIMIT and not inflater.eof and (chunk := stream.read(2**14)):
            size += len(inflater.decompress(chunk))
    return size > DICOM_LIMIT


def _make_little_endian(dataset: Dataset) -> None:
    """pydicom leaves palettes, tables and overlays as bytes, and takes a palette's for little-endian."""
    for element in dataset.iterall():
        is_deep_pixels = element.keyword == "PixelData" and dataset.BitsAllocated > 16
        if element.value and (size := dataset.BitsAllocated // 8 if is_deep_pixels else WORD_BYTES.get(element.VR)):
            element.value = np.frombuffer(element.value, f"u{size}").byteswap().tobytes()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian


def _pixel_keyword(dataset: Dataset) -> str:
    return next((keyword for keyword in PIXEL_KEYWORDS if keyword in dataset), "")


def _stored(dataset: Dataset, number: int) -> np.ndarray:
    """A frame's stored values, as (C, H, W)."""
    if dataset.BitsAllocated == 1:  # frames may start inside a byte, where pydicom cannot find them one at a time
        return dataset.pixel_array.reshape(-1, 1, dataset.Rows, dataset.Columns)[number]
    plugin = PLUGIN if is_available(dataset.file_meta.TransferSyntaxUID) else ""
    return np.atleast_3d(pixel_array(dataset, index=number, decoding_plugin=plugin)).transpose(2, 0, 1)


def is_available(syntax: str) -> bool:
    """pydicom asks this of the module that holds a plug-in."""
    return syntax in (*JPEG, *JPEG_LS, *JPEG_2000)


def decode_frame(content: bytes, runner: DecodeRunner) -> bytes:
    """A plug-in for pydicom, on imagecodecs: libjpeg-turbo, CharLS and OpenJPEG are all permissively licensed."""
    if runner.transfer_syntax in JPEG_2000:
        pixels = imagecodecs.jpeg2k_decode(content, planar=False)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # OpenJPEG has undone these
            runner.set_option("photometric_interpretation", "RGB")
    elif runner.transfer_syntax in JPEG_LS:
        pixels = imagecodecs.jpegls_decode(content)
        # pydicom looks for the sign in the stream's top bit, which may lie above the stored ones.
        runner.set_option("jls_precision", min(runner.get_option("jls_precision"), runner.bits_stored))
    else:  # the components as they are stored: pydicom converts colours, by what the data set says they are
        space = "RGB" if runner.samples_per_pixel == 3 else None
        pixels = imagecodecs.jpeg_decode(content, colorspace=space, outcolorspace=space)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", int(pixels.shape != (runner.rows, runner.columns, 3)))
    return pixels.astype(runner.pixel_dtype).tobytes()


for each in (*JPEG, *JPEG_LS, *JPEG_2000):
    get_decoder(each).add_plugin(PLUGIN, (__name__, decode_frame.__name__))


def _frame(dataset: Dataset, number: int) -> Frame:
    stored = _stored(dataset, number)
    patient = str(dataset.get("PatientID") or dataset.get("PatientName") or dataset.get("StudyInstanceUID") or "")
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        is_big_endian = not dataset.original_encoding[1]
        return replace(Frame.of(_looked_up(dataset, stored)), patient=patient, is_read_otherwise=is_big_endian)
    frame = replace(
        Frame.of(stored),
        white=2**dataset.BitsStored - 1 if stored.dtype.kind == "u" else None,  # signed pixels have no natural black
        has_units=dataset.get("Modality") == "CT" and len(stored) == 1 and dataset.BitsAllocated > 8,
        is_inverted=dataset.PhotometricInterpretation == "MONOCHROME1",
        missing=_padding(dataset, stored),
        patient=patient,
    )
    if _has_table(dataset):
        *_, bits = dataset.ModalityLUTSequence[0].LUTDescriptor
        return replace(frame, pixels=_looked_up(dataset, stored), white=2**bits - 1)
    slope, intercept = _rescale(dataset, number)
    if (slope, intercept) == (1, 0):
        return frame
    # Under a smaller slope the values can never reach the stored depth's white, and the picture would be dark.
    white, pixels = frame.white if slope >= 1 else None, stored.astype("f8") * slope + intercept
    return replace(frame, pixels=pixels, white=white, step=frame.step * abs(slope), has_units=True)


def _encode(dataset: Dataset, number: int, frame: Frame) -> np.ndarray:
    """The stored values that come nearest to a frame's pixels."""
    old = _stored(dataset, number)
    slope, intercept = _rescale(dataset, number)
    new = (frame.pixels.astype("f8") - intercept) / slope
    if old.dtype.kind != "f":
        lowest = -(2 ** (dataset.BitsStored - 1)) if old.dtype.kind == "i" else 0
        new = np.nan_to_num(new).round().clip(lowest, lowest + 2**dataset.BitsStored - 1)
        if _has_table(dataset):
            storable = np.arange(lowest, lowest + 2**dataset.BitsStored)
            table, first = np.unique(_looked_up(dataset, storable[None, None])[:, 0].T, axis=0, return_index=True)
            new = storable[first[KDTree(table).query(frame.pixels.transpose(1, 2, 0))[1]]][None]
    if frame.missing is not None:  # padding stays, and nothing else becomes it
        new = np.where(frame.missing | _padding(dataset, new.astype(old.dtype)), old, new)
    return new.astype(old.dtype)


def _has_table(dataset: Dataset) -> bool:
    is_listed = dataset.PhotometricInterpretation == "PALETTE COLOR" or dataset.get("ModalityLUTSequence")
    return bool(is_listed) and dataset.SamplesPerPixel == 1


def _looked_up(dataset: Dataset, stored: np.ndarray) -> np.ndarray:
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(stored[0], dataset)[..., :3].transpose(2, 0, 1)
    return apply_modality_lut(stored.astype("i8"), dataset).astype("u2")


def _rescale(dataset: Dataset, number: int) -> tuple[float, float]:
    """A frame's slope and intercept. An enhanced file keeps them in functional groups, for each frame or for all."""
    if dataset.SamplesPerPixel > 1:
        return 1, 0
    of_frame = (dataset.get("PerFrameFunctionalGroupsSequence") or [])[number : number + 1]
    groups = [*of_frame, *(dataset.get("SharedFunctionalGroupsSequence") or [])]
    holder = next((item for group in groups for item in group.get("PixelValueTransformationSequence") or []), dataset)
    slope = holder.get("RescaleSlope") or dataset.get("DoseGridScaling") or 1
    return float(slope), float(holder.get("RescaleIntercept") or 0)


def _padding(dataset: Dataset, stored: np.ndarray) -> Any:
    """Where the stored values are the mark for "outside the scanned field", or None if there is no such mark."""
    prefix = {"f4": "Float", "f8": "DoubleFloat"}.get(stored.dtype.str[1:], "")
    mark, limit = (dataset.get(f"{prefix}PixelPadding{name}") for name in ("Value", "RangeLimit"))
    if mark is None or len(stored) > 1:
        return None
    bounds = np.array([mark, mark if limit is None else limit])
    if stored.dtype.kind in "iu":  # writers mix up the signed and the unsigned form of these 16 bits
        bounds = bounds.astype(f"{stored.dtype.kind}2")
    return np.isnan(stored) if np.isnan(bounds).any() else (stored >= bounds.min()) & (stored <= bounds.max())


def _drop_unless_carried(holder: Dataset, element: DataElement) -> None:
    """Makers keep thumbnails in private elements, so only those that are plain stay."""
    may_be_picture = element.VR != "SQ" and (element.is_private or isinstance(element.value, bytes))
    is_bulk = may_be_picture and not is_plain(element.value) and not TABLES.fullmatch(element.keyword)
    if is_bulk or element.tag.group in OVERLAY_GROUPS or OF_THE_OLD_IMAGE.fullmatch(element.keyword):
        del holder[element.tag]


def _record_lossy_compression(dataset: Dataset, ratio: float) -> None:
    """Once the pixels are stored uncompressed, the transfer syntax no longer tells of it."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in LOSSY or (syntax in MAYBE_LOSSY and dataset.get("LossyImageCompression") != "00"):
        dataset.LossyImageCompression = "01"
        dataset.setdefault("LossyImageCompressionRatio", f"{ratio:.2f}")


def _mark_as_derived(dataset: Dataset, digest: str, recipe: str) -> None:
    """The image's UID follows from its pixels. The series' follows from the old one, so slices stay together."""
    dataset.SOPClassUID = dataset.get("SOPClassUID") or uid.SecondaryCaptureImageStorage
    _name_the_source(dataset)
    series, instance = (str(dataset.get(keyword)) for keyword in ("SeriesInstanceUID", "SOPInstanceUID"))
    dataset.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[series, recipe])
    dataset.SOPInstanceUID = uid.generate_uid(entropy_srcs=[instance, recipe, digest])
    dataset.SeriesNumber = (int(dataset.get("SeriesNumber") or 0) + SERIES_NUMBER_OFFSET) % 2**31
    dataset.SeriesDescription = f"Restored {dataset.get('SeriesDescription') or ''}"[:LONGEST_DESCRIPTION].strip()
    # The standard allows only PRIMARY for enhanced, PET and nuclear-medicine images.
    is_primary = "SharedFunctionalGroupsSequence" in dataset or dataset.get("Modality") in ("PT", "NM")
    rest = np.atleast_1d(dataset.get("ImageType") or []).tolist()[2:]
    dataset.ImageType = ["DERIVED", "PRIMARY" if is_primary else "SECONDARY", *rest]
    for element in dataset.iterall():
        if element.keyword == "FrameType" and element.VM > 1:
            element.value = ["DERIVED", *element.value[1:]]


def _name_the_source(dataset: Dataset) -> None:
    derivation = _item(DerivationDescription="Restored by pyro-eavae. Not for diagnosis.")
    derivation.DerivationCodeSequence = [_code("113087", "Smoothing")]
    source = dataset.get("SOPInstanceUID")
    reference = {"ReferencedSOPClassUID": dataset.SOPClassUID, "ReferencedSOPInstanceUID": source}
    purpose = _code("121322", "Source image for image processing operation")
    derivation.SourceImageSequence = [_item(**reference, PurposeOfReferenceCodeSequence=[purpose])]
    dataset.update(derivation)
    if shared := dataset.get("SharedFunctionalGroupsSequence"):  # an enhanced image says it among its frames' groups
        for group in dataset.get("PerFrameFunctionalGroupsSequence") or []:
            group.pop("DerivationImageSequence", None)
        shared[0].DerivationImageSequence = [derivation]
        series = _item(SeriesInstanceUID=dataset.get("SeriesInstanceUID"), ReferencedSOPSequence=[_item(**reference)])
        study = _item(StudyInstanceUID=dataset.get("StudyInstanceUID"), ReferencedSeriesSequence=[series])
        dataset.SourceImageEvidenceSequence = [study]


def _code(value: str, meaning: str) -> Dataset:
    return _item(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)


def _item(**attributes: Any) -> Dataset:
    item = Dataset()
    item.update(attributes)  # type: ignore[arg-type]
    return item
