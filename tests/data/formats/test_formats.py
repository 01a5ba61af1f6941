"""Scientific TIFF and DICOM, channels, and what is asked of a file that does not say enough."""

import gzip
import os
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import pack_bits

from pyro_eavae.data.contents import parts_of
from pyro_eavae.data.formats.arrays import array_layout
from pyro_eavae.data.formats.io import read_stacks, write_restored
from pyro_eavae.data.pictures import find_files
from pyro_eavae.data.preparation import Scaling
from pyro_eavae.restoration.pictures import Input

BANDS = np.random.default_rng(0).integers(5000, 65536, size=(6, 20, 30), dtype="u2")
BYTES = (BANDS >> 8).astype("u1")
TWELVE = BANDS[0] >> 4


def read_file(path, *scaling):
    return [picture for part in parts_of(str(path)) for picture in part.read(Scaling(*scaling))]


def read(path, *scaling):
    """(pictures, C, H, W), or the first error."""
    pictures = read_file(path, *scaling)
    errors = [str(picture.error) for picture in pictures if picture.error]
    return errors[0] if errors else np.stack([picture.pixels for picture in pictures])


def assert_reads(path, expected, *scaling):
    pixels = read(path, *scaling)
    assert not isinstance(pixels, str), pixels
    np.testing.assert_array_equal(pixels, np.array(expected, "f4", ndmin=4), strict=True)


def raw(path):
    return np.concatenate([stack.values() for stack in read_stacks(path)])


def random_values(seed, shape, dtype, bits=None):
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return random.normal(size=shape).astype(dtype)
    bits = bits or 8 * dtype.itemsize
    low = -(2 ** (bits - 1)) if dtype.kind == "i" else 0
    return random.integers(low, low + 2**bits, size=shape, dtype=dtype)


def dicom(pixels, bits=None, interpretation="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, interpretation, bits or 8 * pixels.itemsize)
    dataset.update(tags)
    return dataset


def save(dataset, path="a.dcm"):
    pydicom.dcmwrite(path, dataset, enforce_file_format=True)
    return path


def item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


@settings(max_examples=80)
@given(
    seed=st.integers(0, 99),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(5, 40), st.integers(5, 40)),
    dtype=st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]),
    byteorder=st.sampled_from("<>"),
    layout=st.sampled_from(["contig", "separate", "ome", "imagej"]),
    compression=st.sampled_from([None, "zlib", "lzw", "packbits", "zstd"]),
    cut=st.sampled_from([{}, {"rowsperstrip": 3}, {"tile": (16, 16)}]),
)
def test_random_tiffs_read_back_equal(tmp_path_factory, seed, shape, dtype, byteorder, layout, compression, cut):
    path = tmp_path_factory.getbasetemp() / "random.tif"
    dtype = "u2" if layout in ("imagej", "ome") and dtype not in ("u1", "i2", "f4") else dtype
    values = stored = random_values(seed, shape, dtype)
    if layout in ("ome", "imagej") or shape[1] == 1:
        options = {"ome" if layout != "imagej" else layout: True, "metadata": {"axes": "TCYX"}}
        values = stored = values.astype("f4") if dtype == "f2" else values
    else:
        options = {"planarconfig": layout, "extrasamples": ["unspecified"] * (shape[1] - 1)}
        stored = np.moveaxis(values, 1, 3) if layout == "contig" else values
    tifffile.imwrite(
        path, stored, byteorder=byteorder, photometric="minisblack", compression=compression, **cut, **options
    )
    np.testing.assert_array_equal(raw(path), values, strict=True)
    for stack in read_stacks(path):
        np.testing.assert_array_equal(stack.layout.stored(values), tifffile.imread(path))


ENCODERS = {
    uid.JPEGLosslessSV1: lambda frame, bits: imagecodecs.jpeg8_encode(
        frame, lossless=True, predictor=1, bitspersample=bits, **({"outcolorspace": "RGB"} if frame.ndim == 3 else {})
    ),
    uid.JPEGLSLossless: lambda frame, _: imagecodecs.jpegls_encode(frame),
    uid.JPEG2000Lossless: lambda frame, bits: imagecodecs.jpeg2k_encode(
        frame, reversible=True, codecformat="j2k", bitspersample=bits, mct=False
    ),
}
PLAIN = [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian]


@settings(max_examples=80)
@given(
    seed=st.integers(0, 99),
    size=st.tuples(st.integers(1, 3), st.integers(32, 40), st.integers(32, 40)),
    depth=st.sampled_from([("u1", 8), ("i1", 8), ("u2", 12), ("u2", 16), ("i2", 12), ("i2", 16)]),
    layout=st.sampled_from(["grey", "interleaved", "planar"]),
    syntax=st.sampled_from([*PLAIN, uid.RLELossless, *ENCODERS]),
)
def test_random_dicoms_read_back_equal(tmp_path_factory, seed, size, depth, layout, syntax):
    (count, height, width), (dtype, bits) = size, depth
    channels = 1 if layout == "grey" or dtype[0] == "i" else 3
    values = random_values(seed, (count, channels, height, width), dtype, min(bits, 7) if syntax in ENCODERS else bits)
    values = values << (bits - 7) if syntax in ENCODERS else values  # pure noise overflows an encoder's buffer
    frames = values[:, 0] if channels == 1 else np.ascontiguousarray(np.moveaxis(values, 1, 3))
    dataset = dicom(frames if count > 1 else frames[0], bits, "MONOCHROME2" if channels == 1 else "RGB")
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    elif syntax in ENCODERS:
        unsigned = frames.view(f"u{dtype[1]}") & (2**bits - 1)
        codes = [ENCODERS[syntax](frame, bits) for frame in (frames if syntax == uid.JPEG2000Lossless else unsigned)]
        dataset.PixelData, dataset["PixelData"].VR = encapsulate(list(map(bytes, codes))), "OB"
    else:
        if channels == 3 and layout == "planar":
            frames, dataset.PlanarConfiguration = values, 1
        dataset.PixelData = frames.astype(("<" if syntax.is_little_endian else ">") + dtype).tobytes()
    dataset.file_meta.TransferSyntaxUID = syntax
    np.testing.assert_array_equal(
        raw(save(dataset, tmp_path_factory.getbasetemp() / "random.dcm")), values, strict=True
    )


def write_pages(path, *pages):
    with tifffile.TiffWriter(path) as tiff:
        for pixels, options in pages:
            tiff.write(pixels, metadata=None, **options)


TIFFS = {
    "planar colour": (lambda path: tifffile.imwrite(path, BANDS[:3], photometric="rgb"), BANDS[:3] / 65535),
    "one directory": (
        lambda path: tifffile.imwrite(path, BANDS, imagej=True, truncate=True, metadata={"axes": "TYX"}),
        BANDS[:, None] / 65535,
    ),
    "volumes of channels": (
        lambda path: tifffile.imwrite(
            path, BANDS.reshape(2, 3, 20, 30), ome=True, photometric="minisblack", metadata={"axes": "CZYX"}
        ),
        BANDS.reshape(2, 3, 20, 30).swapaxes(0, 1) / 65535,
    ),
    "a bare array": (lambda path: tifffile.imwrite(path, BANDS[:2].transpose(1, 2, 0)), BANDS[:2] / 65535),
    "a fourth band": (
        lambda path: tifffile.imwrite(path, np.dstack(BYTES[:4]), photometric="rgb", extrasamples=["unspecified"]),
        BYTES[:4] / 255,
    ),
    "four channels first": (lambda path: tifffile.imwrite(path, BANDS[:4], photometric="rgb"), BANDS[:4] / 65535),
    "four channels last": (lambda path: tifffile.imwrite(path, np.dstack(BANDS[:4])), BANDS[:4] / 65535),
    "four channels in OME": (lambda path: tifffile.imwrite(path, np.dstack(BANDS[:4]), ome=True), BANDS[:4] / 65535),
    "alpha": (lambda path: Image.fromarray(np.dstack(BYTES[:4])).save(path), BYTES[:3] / 255 * (BYTES[3] / 255)),
    "premultiplied": (
        lambda path: tifffile.imwrite(path, np.dstack(BANDS[:4]), photometric="rgb", extrasamples=["assocalpha"]),
        BANDS[:3] / 65535,
    ),
    "a thumbnail first": (
        lambda path: write_pages(path, (BYTES[0, ::3, ::4], {"subfiletype": 1}), (BANDS[0], {})),
        BANDS[0] / 65535,
    ),
    "a palette": (
        lambda path: tifffile.imwrite(path, BYTES[0], colormap=np.outer([1, 0, 1], np.arange(256) * 257).astype("u2")),
        np.array([1, 0, 1])[:, None, None] * BYTES[0] / 255,
    ),
    "one bit": (lambda path: Image.fromarray(BYTES[0] > 99).save(path, compression="group4"), BYTES[0] > 99),
    "misnamed": (lambda path: Image.fromarray(BYTES[0]).save(path, "PNG"), BYTES[0] / 255),
}


@pytest.mark.parametrize("name", TIFFS)
def test_tiffs_as_people_save_them(name):
    write, expected = TIFFS[name]
    write("a.tif")
    assert_reads("a.tif", expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_pillow_turns_a_photo(orientation):
    tifffile.imwrite("a.tif", BYTES[0], extratags=[(274, "H", 1, orientation)])
    photo = Image.fromarray(BYTES[0])
    photo.getexif()[274] = orientation
    assert_reads("a.tif", np.asarray(ImageOps.exif_transpose(photo)) / 255)


def test_a_smaller_page_is_a_picture_unless_it_is_marked():
    write_pages("a.tif", (BYTES[0], {}), (BYTES[1, ::2, ::2], {}), (BYTES[2], {}))
    heights = [(each.name, each.pixels.shape[1]) for each in read_file("a.tif")]
    assert heights == [("a.tif[0]", 20), ("a.tif[1]", 10), ("a.tif[2]", 20)]


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"compression": "zlib"}, {"metadata": None}])
def test_a_cut_off_stack_says_so(options):
    tifffile.imwrite("a.tif", BANDS, **options)
    os.truncate("a.tif", 4000)
    assert "cut off" in read("a.tif")


def test_everyday_formats():
    Image.fromarray(BANDS[0]).save("clear.png", transparency=int(BANDS[0, 0, 0]))
    assert_reads("clear.png", np.where(BANDS[0] == BANDS[0, 0, 0], 0, BANDS[0]) / 65535)
    Image.fromarray(BYTES[0]).save("a.gif", save_all=True, append_images=[Image.fromarray(BYTES[1])])
    assert_reads("a.gif", BYTES[:2, None] / 255)
    Path("a.pgm").write_bytes(b"P5\n# a comment\n30 20\n4095\n" + TWELVE.astype(">u2").tobytes())
    Path("text.pgm").write_text("P2 30 20 4095\n" + " ".join(map(str, TWELVE.ravel())))
    Path("a.ppm").write_bytes(b"P6 30 20 65535\n" + np.dstack(BANDS[:3]).astype(">u2").tobytes())
    assert_reads("a.pgm", TWELVE / 4095)
    assert_reads("text.pgm", TWELVE / 4095)
    assert_reads("a.ppm", BANDS[:3] / 65535)


def test_an_enhanced_files_frames_have_their_own_rescale():
    def group(intercept):
        return item(PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=intercept)])

    groups = {
        "PerFrameFunctionalGroupsSequence": [item(), group(-1000)],
        "SharedFunctionalGroupsSequence": [group(-1024)],
    }
    path = save(dicom(np.stack([TWELVE, TWELVE]), **groups))
    assert_reads(path, np.stack([TWELVE, TWELVE + 24])[:, None] / 5000, (-1024, 3976))


@pytest.mark.parametrize("slope", [3, 0.001])
def test_a_rescale_that_leaves_the_stored_depth_asks_for_a_range(slope):
    path = save(dicom(TWELVE, 12, RescaleSlope=slope, RescaleIntercept=0))
    assert "--intensity-range" in read(path)
    assert read(path, (0, 4095 * slope))[0, 0] == pytest.approx(TWELVE / 4095, abs=1e-6)


def test_a_modality_table_has_its_own_depth():
    table = np.arange(4000, dtype="<u2")[::-1] * 16
    entry = item()
    entry.add_new("LUTDescriptor", "US", [4000, 50, 16])
    entry.add_new("LUTData", "OW", table.tobytes())
    assert_reads(save(dicom(TWELVE, 12, ModalityLUTSequence=[entry])), table[np.clip(TWELVE, 50, 4049) - 50] / 65535)


@pytest.mark.parametrize(("vr", "mark"), [("SS", -2000), ("US", 63536)])
def test_ct_padding_is_black_and_a_window_clips(vr, mark):
    stored = TWELVE.astype("i2")
    stored[:4] = -2000
    dataset = dicom(stored, Modality="CT", RescaleSlope=1, RescaleIntercept=-1024)
    dataset.add_new("PixelPaddingValue", vr, mark)
    assert_reads(save(dataset), stored.clip(0) / 4095, (-1024, 3071))
    assert "--out-of-range clip" in read("a.dcm", (-160, 240))
    assert_reads("a.dcm", ((stored - 1024 + 160) / 400).clip(0, 1), (-160, 240), "clip")


def test_float_dicom_and_one_without_a_preamble_or_an_extension():
    dataset, values = dicom(BYTES[0]), (BYTES[0] / 255).astype("f4")
    pydicom.dcmwrite(
        "IM1", item(**{each.keyword: each.value for each in dataset}), implicit_vr=True, little_endian=True
    )
    del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
    dataset.update({"BitsAllocated": 32, "FloatPixelData": values.tobytes()})
    save(dataset)
    assert find_files(["."]) == ["./IM1", "./a.dcm"]
    assert_reads("IM1", values)
    assert_reads("a.dcm", values)


@pytest.mark.parametrize(("stated", "white"), [((0, 2000), 2000), ((0, 65535), 4095), ((0, 1), 4095)])
def test_a_stated_range_applies_where_it_fits(stated, white):
    assert_reads(save(dicom(TWELVE // 3, 12)), TWELVE // 3 / white, stated)


def test_noisy_floats_can_be_kept_but_counts_are_not_taken_for_them():
    noisy = BYTES[0] / 255 + random_values(0, (20, 30), "f8") / 5
    np.save("noisy.npy", noisy)
    np.save("counts.npy", BYTES[0] * 1.0)
    assert "--out-of-range keep" in read("noisy.npy")
    assert_reads("noisy.npy", noisy, None, "keep")
    assert "--intensity-range" in read("counts.npy", None, "keep")


@pytest.mark.parametrize(
    ("shape", "channels", "axes"),
    [
        ((32, 48, 2), None, "YXC"),
        ((32, 48, 4), 3, "YXC"),
        ((64, 64, 8), None, "YXC"),
        ((100, 8, 8), None, "QYX"),
        ((100, 64, 16), 1, "QYX"),
        ((3, 32, 32), None, "QYX"),
        ((3, 32, 32), 3, "CYX"),
        ((9, 6, 32, 32), None, "QCYX"),
        ((9, 32, 32, 6), None, "QYXC"),
        ((9, 8, 8, 20), None, "QYXC"),
    ],
)
def test_the_axes_of_a_bare_array(shape, channels, axes):
    assert array_layout(shape, channels).axes == axes


def test_an_archives_arrays_are_told_apart_by_whole_words_and_fail_alone():
    np.savez("a.npz", unlabeled=BYTES[:2], affine=np.eye(4), train_masks=BYTES[:2], other=BYTES[0])
    assert [(each.name, each.error is None) for each in read_file("a.npz")] == [
        ("a.npz[unlabeled][0]", True),
        ("a.npz[unlabeled][1]", True),
        ("a.npz[affine]", False),
        ("a.npz[other]", True),
    ]


def test_an_archive_of_many_pictures_has_its_headers_read_only_twice(monkeypatch):
    np.savez("a.npz", *np.tile(BYTES, (5, 1, 1)))
    headers, read_header = [], np.lib.format.read_array_header_1_0
    monkeypatch.setattr(np.lib.format, "read_array_header_1_0", lambda file: headers.append(1) or read_header(file))
    assert read("a.npz").shape == (30, 1, 20, 30)
    assert len(headers) == 60


def test_a_format_that_is_not_read_gets_an_error_and_text_does_not():
    Path("a.nii.gz").write_bytes(gzip.compress(BANDS.tobytes()))
    Path("b.czi").write_bytes(b"ZISRAWFILE" + bytes(600))
    Path("c.fits").write_text("SIMPLE  =  T".ljust(2880))
    Path("README").write_text("Scans.")
    assert find_files(["."]) == ["./a.nii.gz", "./b.czi", "./c.fits"]
    assert all("not in a format that can be read" in read(file) for file in find_files(["."]))


def test_inks_are_read_as_pillow_reads_them_at_either_depth():
    tifffile.imwrite("a.tif", np.dstack(BYTES[:4]), photometric="separated")
    tifffile.imwrite(
        "b.tif", BYTES[:4] * np.uint16(257), photometric="separated", planarconfig="separate", byteorder=">"
    )
    expected = np.asarray(Image.open("a.tif").convert("RGB")).transpose(2, 0, 1)
    assert np.array_equal(raw("a.tif")[0], expected)
    assert np.abs(raw("b.tif")[0] / 257 - expected).max() <= 0.5


@pytest.mark.parametrize("photometric", ["cielab", "icclab"])
@pytest.mark.parametrize("bits", [8, 16])
def test_cielab_gives_back_the_colours_that_it_was_made_from(photometric, bits):
    colours = np.dstack(BYTES[:3]) // 3 + 80
    spaces = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    ImageCms.profileToProfile(Image.fromarray(colours), *spaces, outputMode="LAB").save("pillow.tif")
    lab = tifffile.imread("pillow.tif").view("u1") ^ np.uint8([0, 128, 128] if photometric == "icclab" else 0)
    tifffile.imwrite("a.tif", lab if bits == 8 else lab * np.uint16([257, 256, 256]), photometric=photometric)
    assert np.abs(255 * read("a.tif")[0] - colours.transpose(2, 0, 1)).max() < 3.5  # 8-bit CIELAB is that coarse


@pytest.mark.parametrize(("bits", "channels"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
def test_a_pngs_transparent_colour_at_every_depth(bits, channels):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    def png(transparent):
        header = struct.pack(">IIBBBBB", 8, 8, bits, channels - 1, 0, 0, 0)
        rows = zlib.compress(8 * (b"\0" + b"\xff" * bits * channels))
        parts = {b"IHDR": header, b"tRNS": transparent.to_bytes(2) * channels, b"IDAT": rows, b"IEND": b""}
        Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts.items()))
        return "a.png"

    assert_reads(png(2**bits - 1), np.zeros((8, 8)))
    assert all(not stack.frame(0).alpha.any() for stack in read_stacks("a.png"))
    assert_reads(png(2**bits - 2), np.ones((8, 8)))


def test_a_mask_hides_what_is_zero_or_transparent():
    seen = BYTES[0] > 99
    tifffile.imwrite("a.tif", seen)
    Image.fromarray(np.dstack([np.full_like(BYTES[0], 255), 255 * seen.astype("u1")])).save("a.png")
    for file in ("a.tif", "a.png"):
        (picture,) = Input(BYTES[1], "a", Path("a.npy"), mask=file).read()
        assert np.array_equal(picture.seen[0, 0], seen)


def test_a_deflated_dicom_is_read_up_to_the_limit(monkeypatch):
    dataset = dicom(np.tile(BANDS[0], (20, 1)))
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    assert_reads(save(dataset), np.tile(BANDS[0], (20, 1)) / 65535)
    monkeypatch.setattr("pyro_eavae.data.formats.dicom.DICOM_LIMIT", 20_000)
    assert os.path.getsize("a.dcm") < 20_000
    assert "past the limit of 1 GiB" in read("a.dcm")


def test_frames_of_one_bit_may_start_inside_a_byte():
    frames = (BYTES[:3, :7, :9] > 128).astype("u1")
    dataset = dicom(frames, 1)
    dataset.update({"BitsAllocated": 1, "PixelData": pack_bits(frames.ravel())})
    assert_reads(save(dataset), frames[:, None])


@pytest.mark.parametrize("syntax", PLAIN)
@pytest.mark.parametrize("table", ["palette", "modality"])
def test_a_dicoms_table_is_read_and_inverted_in_any_byte_order(table, syntax):
    entries = (np.arange(256) * 235 + 2).astype("u2")
    content = entries.astype("<u2" if syntax.is_little_endian else ">u2").tobytes()
    dataset = dicom(BYTES[0], interpretation="PALETTE COLOR" if table == "palette" else "MONOCHROME2")
    holder = dataset if table == "palette" else item()
    for name in [f"{colour}PaletteColorLookupTable" for colour in ("Red", "Green", "Blue")] if holder else ["LUT"]:
        holder.add_new(f"{name}Descriptor", "US", [256, 0, 16])
        holder.add_new(f"{name}Data", "OW", content)
    if table == "modality":
        dataset.ModalityLUTSequence = [holder]
    dataset.file_meta.TransferSyntaxUID = syntax
    assert_reads(save(dataset), entries[BYTES[0]] / 65535)
    write_restored(Path("b.dcm"), "a.dcm", [raw("a.dcm") - 300.0], "same", "")
    assert_reads("b.dcm", entries[BYTES[0] - 1] / 65535)


def test_a_dicom_names_its_patient():
    for tags, patient in [({"PatientID": "7", "PatientName": "A^B"}, "7"), ({"PatientName": "A^B"}, "A^B"), ({}, "")]:
        assert [stack.frame(0).patient for stack in read_stacks(save(dicom(BYTES[0], **tags)))] == [patient]
