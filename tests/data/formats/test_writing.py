"""New pixels go back with all that described the old ones, as the formats' own libraries read them."""

import json
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, ImageCms, ImageSequence
from pydicom import uid
from pydicom.data import get_testdata_file

from pyro_eavae.data.formats.io import output_names, read_stacks, write_like

DEEP = np.random.default_rng(0).integers(1000, 60000, size=(2, 3, 4, 20, 30), dtype="u2")
BYTES = (DEEP >> 8).astype("u1")
GREY, COLOUR = BYTES[0, 0, 0], np.dstack(BYTES[0, 0, :3])
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
KINDS = ("own", "float", "sd")
every_kind = pytest.mark.parametrize("kind", KINDS)


def values_of(path):
    return [stack.values() for stack in read_stacks(path)]


def rewrite(original, kind="own", change=lambda values: values // 2 + 1, recipe=""):
    """The file that is written, and what was not carried."""
    path = Path("out", output_names([Path(Path(original).name)])[0][kind])
    path.parent.mkdir(exist_ok=True)
    new = [change(values.astype("f8")) for values in values_of(original)]
    return path, write_like(path, original, new, kind, recipe)


def assert_changed(original, path, tolerance=0):
    for old, new in zip(values_of(original), values_of(path), strict=True):
        assert new.shape == old.shape
        np.testing.assert_allclose(new, old // 2 + 1, atol=tolerance)


def first_page(path):
    with tifffile.TiffFile(path) as tiff:
        return {tag.name: tag.value for tag in reversed(tiff.pages.first.tags.values())}


def imagej_notes(path):
    with tifffile.TiffFile(path) as tiff:
        return tiff.imagej_metadata


def two_series(path, **options):
    with tifffile.TiffWriter(path, **options) as tiff:
        tiff.write(DEEP[0], photometric="minisblack", metadata={"axes": "ZCYX", "PhysicalSizeX": 0.11})
        tiff.write(COLOUR[:15], metadata={"Name": "second"})
        tiff.write(COLOUR[:9], metadata={"Name": "label"})


def pages(path, *arrays, **options):
    with tifffile.TiffWriter(path) as tiff:
        for number, array in enumerate(arrays):
            tiff.write(array, metadata=None, description=f"page {number}", **options)


def saved(array, **options):
    return lambda path: tifffile.imwrite(path, array, **options)


GREY_STACK = {"photometric": "minisblack"}
OME = {"axes": "TZCYX", "PhysicalSizeX": 110, "PhysicalSizeXUnit": "nm", "Channel": {"Name": ["DAPI", "α", "b", "c"]}}
IMAGEJ = {"axes": "TZCYX", "finterval": 2.5, "tunit": "min", "unit": "um", "Labels": list("abcdefgh") * 3}
RAMP = np.outer([257, 0, 128], np.arange(256)).astype("u2")
TIFFS = {
    "OME": saved(DEEP, ome=True, metadata=OME, **GREY_STACK),
    "OME, big-endian BigTIFF": saved(DEEP, ome=True, metadata=OME, byteorder=">", bigtiff=True, **GREY_STACK),
    "OME of two series": lambda path: two_series(path, ome=True),
    "OME with a lookup table": saved(BYTES[0, 0], ome=True, colormap=RAMP, metadata={"axes": "ZYX"}),
    "two arrays": two_series,
    "ImageJ": saved(DEEP, imagej=True, metadata=IMAGEJ, resolution=(3.5, 7)),
    "ImageJ, big-endian": saved(
        DEEP, imagej=True, metadata=IMAGEJ | {"LUTs": [(RAMP >> 8).astype("u1")] * 4}, byteorder=">"
    ),
    "ImageJ, signed": saved(DEEP[0, 0].view("i2"), imagej=True, metadata={"axes": "ZYX", "spacing": 3}),
    "ImageJ of one directory": saved(DEEP, imagej=True, truncate=True, metadata=IMAGEJ),
    "ImageJ with a lookup table": saved(BYTES[0, 0], imagej=True, colormap=RAMP, metadata={"axes": "TYX"}),
    "ImageJ in colour": saved(np.stack([COLOUR, COLOUR]), imagej=True),
    "an array of one directory": saved(DEEP[0, 0], truncate=True, **GREY_STACK),
    "an array of two bands": saved(np.dstack(DEEP[0, 0, :2]), metadata={"note": "mine"}),
    "pages": lambda path: pages(path, GREY, COLOUR[:12], GREY, compression="lzw"),
    "equal pages": lambda path: pages(path, *BYTES[0].reshape(-1, 20, 30)),
    "planes": saved(DEEP[0, 0, :3], photometric="rgb", iccprofile=PROFILE, tile=(16, 16), software="scope"),
    "12 bits": saved(DEEP[0, 0] >> 4, bitspersample=12, **GREY_STACK),
    "14 bits, big-endian": saved(DEEP[0, 0] >> 2, bitspersample=14, byteorder=">", **GREY_STACK),
    "ScanImage": lambda path: pages(path, *BYTES[0].reshape(-1, 20, 30), software="SI.version = 3"),
    "10 bits in colour": saved(np.dstack(DEEP[0, 0, :3, :, :29]) >> 6, bitspersample=10),
    "4 bits": saved(GREY >> 4, bitspersample=4),
    "32 bits": saved(DEEP[0, 0, 0].astype("i4")),
    "doubles": saved(DEEP[0, 0, 0].astype("f8"), byteorder=">"),
    "a fourth band": saved(np.dstack(DEEP[0, 0]), photometric="rgb", extrasamples=["unspecified"]),
    "grey bands": saved(DEEP[0, 0], planarconfig="separate", **GREY_STACK),
    "white is zero": saved(GREY, photometric="miniswhite"),
    "GeoTIFF": saved(GREY, extratags=[(33550, "d", 3, (10, 20, 0)), (34735, "H", 4, (1, 1, 0, 0))], byteorder=">"),
    "a maker's note": saved(GREY, extratags=[(65000, "s", 0, "5 µm".encode())], description="hello", datetime=True),
    **{
        f"orientation {code}": saved(GREY, resolution=(100, 300), extratags=[(274, "H", 1, code)])
        for code in range(2, 9)
    },
}
OF_THE_ENCODING = ("Strip", "Tile", "RowsPer", "Compression", "Predictor")
OF_THE_TYPE = ("BitsPerSample", "SampleFormat", "Photometric")


def description_of(path, kind):
    """Each series' axes and shape, and each page's tags."""
    ignored = OF_THE_ENCODING if kind == "own" else OF_THE_ENCODING + OF_THE_TYPE
    with tifffile.TiffFile(path) as tiff:
        series = [(each.kind, each.axes, each.shape) for each in tiff.series]
        tags = [
            page.aspage().tags.values() for page in (tiff.pages[:1] if tiff.is_imagej or tiff.is_shaped else tiff.pages)
        ]
        tags = [[(tag.name, repr(tag.value)) for tag in page if not tag.name.startswith(ignored)] for page in tags]
    text = repr((series, tags))
    return text if kind == "own" else text.replace('"uint16"', '"float"').replace('"uint8"', '"float"')


@every_kind
@pytest.mark.parametrize("name", TIFFS)
def test_a_tiff_keeps_every_tag(name, kind):
    original = "a.ome.tif" if "OME" in name else "a.tif"
    TIFFS[name](original)
    path, lost = rewrite(original, kind)
    assert lost == []
    assert_changed(original, path)
    assert description_of(path, kind) == description_of(original, kind)
    assert (tifffile.imread(path).dtype.kind == "f") == (kind != "own" or name == "doubles")


def test_a_lookup_table_stays_one_channel():
    TIFFS["ImageJ with a lookup table"]("a.tif")
    assert np.array_equal(values_of("a.tif")[0], BYTES[0, 0, :, None])


def test_values_are_rounded_and_stop_at_the_files_white():
    TIFFS["12 bits"]("a.tif")
    path, _ = rewrite("a.tif", change=lambda values: 2 * values - 999.4)
    assert np.array_equal(tifffile.imread(path), (2 * (DEEP[0, 0] >> 4).astype(int) - 999).clip(0, 4095))


@every_kind
@pytest.mark.parametrize("meaning", ["assocalpha", "unassalpha"])
def test_alpha_stays_in_its_place(meaning, kind):
    samples = np.dstack([*DEEP[0, 0], DEEP[1, 0, 0]])
    tifffile.imwrite("a.tif", samples, photometric="rgb", extrasamples=[meaning, "unspecified"])
    path, _ = rewrite("a.tif", kind)
    assert_changed("a.tif", path)
    assert tifffile.imread(path)[..., 3] == pytest.approx(samples[..., 3] / (1 if kind == "own" else 65535))
    assert first_page(path)["ExtraSamples"] == first_page("a.tif")["ExtraSamples"]


@pytest.mark.parametrize(("kind", "offset", "slope"), [("own", -100, -2), ("float", -100, -2), ("sd", 0, 2)])
def test_imagejs_calibration_holds_and_an_sd_has_no_offset(kind, offset, slope):
    tifffile.imwrite("a.tif", GREY, imagej=True, metadata={"cf": 0, "c0": -100.0, "c1": -2.0, "vunit": "HU"})
    path, lost = rewrite("a.tif", kind)
    notes = imagej_notes(path)
    assert (notes["vunit"], lost) == ("HU", [])
    assert np.array_equal(notes["c0"] + notes["c1"] * tifffile.imread(path), offset + slope * (GREY // 2 + 1.0))


def test_a_curved_calibration_is_not_claimed_for_an_sd():
    tifffile.imwrite("a.tif", GREY, imagej=True, metadata={"cf": 1, "c0": 1.0, "c1": 2.0, "c2": 3.0, "vunit": "OD"})
    path, (lost,) = rewrite("a.tif", "sd")
    assert "calibration" in lost
    assert not {"cf", "c0", "vunit"} & set(imagej_notes(path))


@every_kind
@pytest.mark.parametrize(("dtype", "mark"), [("f4", -9999), ("f4", np.nan), ("i2", -32768), ("u1", 0), ("u1", 255)])
def test_no_data_stays_and_nothing_else_becomes_it(dtype, mark, kind):
    bands = BYTES[0, 0, :2].astype(dtype)
    bands[1, :5] = mark
    is_missing = np.zeros(bands.shape, bool)
    is_missing[1, :5] = True
    gdal = '<GDALMetadata><Item name="OFFSET" role="offset">7</Item>'
    gdal += '<Item name="SCALE" role="scale">2</Item></GDALMetadata>'
    tags = [(42113, "s", 0, str(mark)), (42112, "s", 0, gdal)]
    tifffile.imwrite("a.tif", bands, planarconfig="separate", extratags=tags, **GREY_STACK)
    near = mark + 0.3 if dtype != "f4" else 1
    path, _ = rewrite("a.tif", kind, lambda values: np.full_like(values, near))
    for file in ("a.tif", path):
        assert np.array_equal(next(stack.frame(0).missing for stack in read_stacks(file)), is_missing)
    assert "SCALE" in first_page(path)["GDAL_METADATA"]
    assert ("OFFSET" in first_page(path)["GDAL_METADATA"]) == (kind != "sd")


def test_an_ome_sd_file_points_to_itself():
    TIFFS["OME"]("a.ome.tif")
    xml = tifffile.tiffcomment("a.ome.tif")
    own = '<UUID FileName="a.ome.tif">' + xml.split('UUID="')[1].split('"')[0] + "</UUID></TiffData>"
    tifffile.tiffcomment("a.ome.tif", xml.replace('PlaneCount="24"/>', f'PlaneCount="24">{own}').encode())
    path, _ = rewrite("a.ome.tif", "sd")
    assert f'FileName="{path.name}"' in tifffile.tiffcomment(path)


def thumbnail_first(path):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(GREY[::3, ::4], subfiletype=1, metadata=None)
        tiff.write(GREY, metadata=None)


def pyramid(path):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(GREY, subifds=1)
        tiff.write(GREY[::2, ::2], subfiletype=1)


@every_kind
@pytest.mark.parametrize(
    ("write", "words"),
    [
        (thumbnail_first, "thumbnails"),
        (pyramid, "reduced copies"),
        (saved(GREY, colormap=RAMP), "PALETTE"),
        (saved(BYTES[0, 0], colormap=RAMP, metadata=None), "PALETTE"),
        (saved(DEEP[0, 0], photometric="separated", planarconfig="separate"), "SEPARATED"),
        (saved(COLOUR, photometric="cielab"), "CIELAB"),
    ],
)
def test_what_a_tiff_loses_is_named(write, words, kind):
    write("a.tif")
    path, (lost,) = rewrite("a.tif", kind)
    assert words in lost
    assert_changed("a.tif", path)


@every_kind
@pytest.mark.parametrize("options", [{"photometric": "minisblack"}, {"colormap": RAMP}])
@pytest.mark.parametrize("text", [None, "slide 7, 0.3 µm".encode()])
def test_a_tiff_keeps_its_descriptions_even_if_its_colours_are_converted(text, options, kind):
    tifffile.imwrite("a.tif", BYTES[0, 0], description=text, metadata={"pixel_size": 0.3}, **options)
    path, _ = rewrite("a.tif", kind)
    assert_changed("a.tif", path)
    with tifffile.TiffFile(path) as tiff:
        assert tiff.shaped_metadata[0]["pixel_size"] == 0.3
        assert text is None or tiff.pages.first.description == text.decode()


def camera_exif(orientation=6):
    exif = Image.Exif()
    exif.update({271: "Maker", 274: orientation, 0x8769: {0x829A: 0.25, 0x8827: 800}, 0x8825: {1: "N"}})
    exif[270] = "0.3 µm".encode()
    return exif.tobytes()


@every_kind
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_a_photo_keeps_its_exif_profile_and_pixel_size(suffix, kind):
    original = f"a.{suffix}"
    Image.fromarray(COLOUR).save(original, exif=camera_exif(), icc_profile=PROFILE, dpi=(100, 300))
    path, lost = rewrite(original, kind)
    assert lost == []
    assert_changed(original, path, tolerance=4 * (path.suffix == ".jpg"))
    if path.suffix == ".tif":
        tags = first_page(path)
        found = tags["Make"], tags["Orientation"], tags["ExifTag"]["ISOSpeedRatings"], tags["GPSTag"]["GPSLatitudeRef"]
        assert (*found, tags["InterColorProfile"]) == ("Maker", 6, 800, "N", PROFILE)
        assert suffix == "tif" or tags["ImageDescription"] == "0.3 µm"  # into a TIFF, Pillow saved it as "??"
        assert suffix == "webp" or np.divide(*tags["YResolution"]) == pytest.approx(300, rel=1e-4)
    else:
        with Image.open(original) as old, Image.open(path) as new:
            assert (new.size, new.info) == (old.size, old.info)


@pytest.mark.parametrize("samples", [GREY, COLOUR, np.dstack(BYTES[0, 0]), DEEP[0, 0, 0], np.dstack(DEEP[0, 0])])
def test_a_png_keeps_its_gamma_text_and_alpha(samples):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    content = imagecodecs.png_encode(samples)
    extra = chunk(b"gAMA", struct.pack(">I", 100000)) + chunk(b"tEXt", b"Title\0cells")
    extra += chunk(b"sCAL", b"\x012e-7\x003e-7")
    Path("a.png").write_bytes(content[:33] + extra + content[33:])
    path, _ = rewrite("a.png")
    assert_changed("a.png", path)
    with Image.open(path) as image:
        assert (image.info["gamma"], image.info["Title"]) == (1, "cells")
    assert np.array_equal(
        np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))[..., 3:], np.atleast_3d(samples)[..., 3:]
    )
    notes = json.loads(first_page(rewrite("a.png", "sd")[0])["ImageDescription"])["original"]
    assert (notes["gamma"], notes["sCAL"]) == (1, "\x012e-7\x003e-7")


@pytest.mark.parametrize("maker", ["Micro-Manager", "ScanImage"])
def test_a_makers_file_header_is_named_as_lost(maker):
    tags = {"software": "SI.version = 3"} if maker == "ScanImage" else {"extratags": [(51123, "s", 0, '{"a": 1}')]}
    tifffile.imwrite("a.tif", GREY, bigtiff=maker == "ScanImage", metadata=None, **tags)
    assert rewrite("a.tif")[1] == [f"{maker}'s file header"]


def timing_of(path):
    with Image.open(path) as image:
        return image.info.get("loop"), [frame.copy().info.get("duration") for frame in ImageSequence.Iterator(image)]


@pytest.mark.parametrize("mode", ["L", "RGBA"])
@pytest.mark.parametrize("options", [{}, {"loop": 0}, {"loop": 3, "default_image": True}])
@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animation_keeps_its_timing(suffix, options, mode):
    first, *rest = (
        Image.fromarray(np.dstack([each, each > 50]) * np.uint8([1, 255])).convert(mode) for each in BYTES[0, 0]
    )
    original = f"a.{suffix}"
    first.save(original, save_all=True, append_images=rest, duration=[50, 500, 1000, 20], **options)
    path, lost = rewrite(original)
    assert (timing_of(path), lost) == (timing_of(original), [])
    for (old,), (new,) in [[[stack.frames() for stack in read_stacks(file)] for file in (original, path)]]:
        for before, after in zip(old, new, strict=True):
            is_shown = np.broadcast_to(True if before.alpha is None else before.alpha > 0, before.pixels.shape)
            assert np.array_equal(after.is_black, ~is_shown)
            assert np.array_equal(after.pixels[is_shown], before.pixels[is_shown] // 2 + 1)
    assert "500, 1000" in first_page(rewrite(original, "sd")[0])["ImageDescription"].replace(".0", "")


def test_what_a_photo_loses_is_named():
    Image.fromarray(COLOUR).convert("CMYK").save("a.jpg", icc_profile=PROFILE)
    path, (lost,) = rewrite("a.jpg")
    assert "CMYK" in lost
    assert b"ICC_PROFILE" not in path.read_bytes()
    Image.fromarray(COLOUR).save("a.gif")
    assert "256 colours" in rewrite("a.gif", change=lambda values: np.dstack([COLOUR]).transpose(2, 0, 1)[None])[1][0]


@every_kind
def test_netpbm_bmp_and_arrays(kind):
    Path("a.pgm").write_text("P2 # mine\n30 20 4095\n" + " ".join(map(str, (DEEP[0, 0, 0] >> 4).flat)))
    Image.fromarray(COLOUR).save("b.bmp", dpi=(100, 200))
    np.save("c.npy", DEEP[0].astype(">u2"))
    np.savez_compressed("d.npz", labels=[1, 2, 3, 4], images=BYTES[0, 0], masks=BYTES[0, 1], notes=np.array([{}]))
    for original in ("a.pgm", "b.bmp", "c.npy", "d.npz"):
        path, lost = rewrite(original, kind)
        assert_changed(original, path)
        assert (values_of(path)[0].dtype, lost) == (values_of(original)[0].dtype if kind == "own" else "f4", [])
    with np.load(path) as archive:
        assert archive.files == (["images"] if kind == "sd" else ["labels", "images", "masks", "notes"])


def test_no_two_outputs_share_a_name():
    names = [
        Path(name) for name in ("a.png", "a.tif", "a.jpg", "b.png", "IM.1", "IM.2", "c.npy", "b2.sd.tif", "b2.png")
    ]
    outputs = output_names(names)
    assert outputs[3] == {"own": Path("b.png"), "float": Path("b.tif"), "sd": Path("b.sd.tif")}
    every = [path for each in outputs for path in set(each.values())]
    assert len(set(every)) == len(every)


def test_a_formats_libraries_are_imported_only_when_it_is_met():
    Image.fromarray(GREY).save("a.png")
    program = """
import sys
from pyro_eavae.data.formats.io import read_stacks
[stack.values() for stack in read_stacks("a.png")]
print(sorted({"PIL", "tifffile", "imagecodecs", "pydicom"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "['PIL']\n"


def shipped(name):
    return get_testdata_file(name, download=False)


def enhanced(sop_class, count=1):
    """A CT slice as an enhanced image, whose frames have their own type and rescale."""

    def item(**attributes):
        dataset = pydicom.Dataset()
        dataset.update(attributes)
        return dataset

    dataset = pydicom.dcmread(shipped("CT_small.dcm"))
    kind = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
    frame_type = "CTImageFrameTypeSequence" if sop_class == uid.EnhancedCTImageStorage else "MRImageFrameTypeSequence"
    frames = [
        item(PixelValueTransformationSequence=[item(RescaleSlope=1 + n, RescaleIntercept=-n)]) for n in range(count)
    ]
    dataset.update({"SOPClassUID": sop_class, "ImageType": kind, "NumberOfFrames": count})
    dataset.SharedFunctionalGroupsSequence = [item(**{frame_type: [item(FrameType=kind)]})]
    dataset.PerFrameFunctionalGroupsSequence, dataset.PixelData = frames, dataset.PixelData * count
    dataset.save_as(path := f"{sop_class.keyword}.dcm", enforce_file_format=True)
    return path


def dicom_files():
    names = ["CT_small", "MR_small_implicit", "MR_small_bigendian", "MR_small_jp2klossless", "JPEG-lossy"]
    names += ["SC_rgb_jpeg_dcmtk", "SC_rgb_rle_2frame", "ExplVR_BigEnd", "rtdose_expb", "rtdose_1frame"]
    names += ["examples_palette", "liver_1frame", "SC_ybr_full_422_uncompressed"]
    made = [enhanced(uid.EnhancedCTImageStorage), enhanced(uid.EnhancedMRImageStorage, 2)]
    return [*(shipped(f"{name}.dcm") for name in names), *made]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dicom_pixels_go_back_through_the_files_own_encoding():
    for original in dicom_files():
        path, lost = rewrite(original, change=lambda values: values[..., ::-1])
        assert np.array_equal(values_of(path)[0], values_of(original)[0][..., ::-1]), original
        assert bool(lost) == ("palette" in original)


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_derived_dicom_has_no_error_that_its_source_lacked():
    def errors(path):
        output = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr
        return {line for line in output.splitlines() if "Error" in line}

    for original in dicom_files():
        assert errors(rewrite(original)[0]) <= errors(original), original
    spoiled = pydicom.dcmread(shipped("CT_small.dcm"))
    spoiled.ImageType[0] = "RESTORED"
    spoiled.save_as("spoiled.dcm")
    assert errors("spoiled.dcm") - errors(shipped("CT_small.dcm"))


def test_a_derived_dicom_cannot_be_taken_for_its_source_or_for_another():
    def derived(path, recipe, shift):
        return pydicom.dcmread(rewrite(path, change=lambda values: values + shift, recipe=recipe)[0])

    source = pydicom.dcmread(path := enhanced(uid.EnhancedCTImageStorage))
    first, other_pixels, other_job = derived(path, "a", 1), derived(path, "a", 2), derived(path, "b", 1)
    assert len({each.SOPInstanceUID for each in (source, first, other_pixels, other_job)}) == 4
    assert first.SeriesInstanceUID == other_pixels.SeriesInstanceUID
    assert len({each.SeriesInstanceUID for each in (source, first, other_job)}) == 3
    assert first.file_meta.MediaStorageSOPInstanceUID == first.SOPInstanceUID
    assert (first.SeriesNumber, first.SeriesDescription, first.NumberOfFrames) == (1001, "Restored", 1)
    (shared,) = first.SharedFunctionalGroupsSequence
    assert first.ImageType == shared.CTImageFrameTypeSequence[0].FrameType == ["DERIVED", "PRIMARY", "VOLUME", "NONE"]
    for holder in (first, shared.DerivationImageSequence[0]):
        assert holder.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID


def test_lossy_compression_stays_on_record():
    dataset = pydicom.dcmread(shipped("SC_rgb_jpeg_dcmtk.dcm"))
    del dataset.LossyImageCompression
    dataset.save_as("a.dcm")
    assert pydicom.dcmread(rewrite("a.dcm")[0]).LossyImageCompression == "01"
    assert "LossyImageCompression" not in pydicom.dcmread(rewrite(shipped("MR_small_jp2klossless.dcm"))[0])


@pytest.mark.parametrize("kind", ["float", "sd"])
def test_a_dicoms_floats_are_a_tiff_with_its_geometry_and_no_patient(kind):
    dataset = pydicom.dcmread(shipped("CT_small.dcm"))
    dataset.PixelSpacing = [0.5, 0.25]
    dataset.save_as("a.dcm")
    path, lost = rewrite("a.dcm", kind)
    assert np.array_equal(tifffile.imread(path), (dataset.pixel_array - 1024) // 2 + 1)
    with tifffile.TiffFile(path) as tiff:
        assert tiff.pages.first.get_resolution("millimeter") == pytest.approx((4, 2))
    assert dataset.PatientID.encode() not in path.read_bytes()
    assert bool(lost) == (kind == "float")
