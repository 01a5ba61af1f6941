"""New pixels go back with all that described the old ones, as the formats' own libraries read them."""

import base64
import io
import json
import re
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

from pyro_eavae.data.formats.io import output_names, read_stacks, write_restored

DEEP = np.random.default_rng(0).integers(1000, 60000, size=(2, 3, 4, 20, 30), dtype="u2")
BYTES = (DEEP >> 8).astype("u1")
GREY, COLOUR = BYTES[0, 0, 0], np.dstack(BYTES[0, 0, :3])
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
KINDS = ("same", "float", "sd")
every_kind, as_a_picture = (pytest.mark.parametrize("kind", kinds) for kinds in (KINDS, KINDS[:2]))


def values_of(path):
    return [stack.values() for stack in read_stacks(path)]


def rewrite(original, kind="same", change=lambda values: values // 2 + 1, recipe=""):
    path = Path("out", output_names([Path(Path(original).name)])[0][kind])
    path.parent.mkdir(exist_ok=True)
    new = [change(values.astype("f8")) for values in values_of(original)]
    write_restored(path, original, new, kind, recipe)
    return path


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
PLACED = [(33550, "d", 3, (10, 20, 0)), (33922, "d", 1200, np.arange(1200.0)), (286, 5, 1, (3, 7))]
PLACED += [(301, "H", 768, RAMP.ravel()), (33422, "B", 4, b"\0\1\1\2")]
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
    "GeoTIFF": saved(GREY, extratags=[(33550, "d", 3, (10, 20, 0)), (34735, "H", 4, (1, 1, 0, 0))]),
    "GeoTIFF, big-endian": saved(GREY, extratags=PLACED, byteorder=">"),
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
    ignored = OF_THE_ENCODING if kind == "same" else OF_THE_ENCODING + OF_THE_TYPE
    with tifffile.TiffFile(path) as tiff:
        series = [(each.kind, each.axes, each.shape) for each in tiff.series]
        tags = [
            page.aspage().tags.values() for page in (tiff.pages[:1] if tiff.is_imagej or tiff.is_shaped else tiff.pages)
        ]
        tags = [[(tag.name, repr(tag.value)) for tag in page if not tag.name.startswith(ignored)] for page in tags]
        notes = tiff.imagej_metadata or tiff.shaped_metadata or (tiff.is_ome and tifffile.xml2dict(tiff.ome_metadata))
    tags = [[tag for tag in page if not (notes and tag[0].startswith(("ImageDesc", "IJMeta")))] for page in tags]
    if isinstance(notes, tuple):
        notes = [{key: value for key, value in each.items() if key not in ("axes", "truncated")} for each in notes]
    text = re.sub(r"urn:uuid:[\w-]+", "", repr((series, tags, notes)))
    return text if kind == "same" else text.replace("'uint16'", "'float'").replace("'uint8'", "'float'")


@every_kind
@pytest.mark.parametrize("name", TIFFS)
def test_a_tiff_keeps_what_describes_it(name, kind):
    original = "a.ome.tif" if "OME" in name else "a.tif"
    TIFFS[name](original)
    path = rewrite(original, kind)
    assert_changed(original, path)
    assert (tifffile.imread(path).dtype.kind == "f") == (kind != "same" or name == "doubles")
    if kind == "sd":
        assert [first_page(path)[tag] for tag in ("SamplesPerPixel", "PhotometricInterpretation")] == [1, 1]
        assert first_page(path)["XResolution"] == first_page(original)["XResolution"]
    elif (name, kind) != ("ImageJ in colour", "float"):  # for ImageJ, colour floats are channels
        assert description_of(path, kind) == description_of(original, kind)


@pytest.mark.parametrize(
    ("name", "kept", "dropped"),
    [
        ("OME", [b'PhysicalSizeX="110"', b'PhysicalSizeXUnit="nm"', b'SizeZ="3"'], [b"DAPI"]),
        ("ImageJ", [b"finterval=2.5", b"tunit=min", b"unit=um", b"slices=3"], ["a".encode("utf-16-le") + b"b"]),
        ("GeoTIFF", [struct.pack("<3d", 10, 20, 0)], []),
        ("a maker's note", [], [b"hello", "µm".encode()]),
        ("an array of two bands", [], [b"mine"]),
        ("planes", [], [b"scope", PROFILE]),
    ],
)
def test_an_sd_file_has_geometry_alone(name, kept, dropped):
    TIFFS[name]("a.tif")
    content = rewrite("a.tif", "sd").read_bytes()
    assert [each for each in kept + dropped if each in content] == kept
    assert all(each in Path("a.tif").read_bytes() for each in kept + dropped)


def test_a_lookup_table_stays_one_channel():
    TIFFS["ImageJ with a lookup table"]("a.tif")
    assert np.array_equal(values_of("a.tif")[0], BYTES[0, 0, :, None])


def test_values_are_rounded_and_stop_at_the_files_white():
    TIFFS["12 bits"]("a.tif")
    path = rewrite("a.tif", change=lambda values: 2 * values - 999.4)
    assert np.array_equal(tifffile.imread(path), (2 * (DEEP[0, 0] >> 4).astype(int) - 999).clip(0, 4095))


@as_a_picture
@pytest.mark.parametrize("meaning", ["assocalpha", "unassalpha"])
def test_alpha_stays_in_its_place(meaning, kind):
    samples = np.dstack([*DEEP[0, 0], DEEP[1, 0, 0]])
    tifffile.imwrite("a.tif", samples, photometric="rgb", extrasamples=[meaning, "unspecified"])
    path = rewrite("a.tif", kind)
    assert_changed("a.tif", path)
    assert tifffile.imread(path)[..., 3] == pytest.approx(samples[..., 3] / (1 if kind == "same" else 65535))
    assert first_page(path)["ExtraSamples"] == first_page("a.tif")["ExtraSamples"]


@pytest.mark.parametrize(("kind", "offset", "slope"), [("same", -100, -2), ("float", -100, -2), ("sd", 0, 2)])
def test_imagejs_calibration_holds_and_an_sd_has_no_offset(kind, offset, slope):
    tifffile.imwrite("a.tif", GREY, imagej=True, metadata={"cf": 0, "c0": -100.0, "c1": -2.0, "vunit": "HU"})
    path = rewrite("a.tif", kind)
    notes = imagej_notes(path)
    assert notes["vunit"] == "HU"
    assert np.array_equal(notes["c0"] + notes["c1"] * tifffile.imread(path), offset + slope * (GREY // 2 + 1.0))


def test_a_curved_calibration_is_not_claimed_for_an_sd():
    tifffile.imwrite("a.tif", GREY, imagej=True, metadata={"cf": 1, "c0": 1.0, "c1": 2.0, "c2": 3.0, "vunit": "OD"})
    path = rewrite("a.tif", "sd")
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
    path = rewrite("a.tif", kind, lambda values: np.full_like(values, near))
    for file in ("a.tif", path):
        assert np.array_equal(next(stack.frame(0).missing for stack in read_stacks(file)), is_missing)
    assert "SCALE" in first_page(path)["GDAL_METADATA"]
    assert ("OFFSET" in first_page(path)["GDAL_METADATA"]) == (kind != "sd")


def uuids_of(path):
    return set(re.findall(r"urn:uuid:[\w-]+", tifffile.tiffcomment(path)))


@pytest.mark.parametrize("name", ["label", "macro image"])
@pytest.mark.parametrize("label_first", [False, True])
def test_a_slides_label_goes_and_each_file_has_its_uuid(name, label_first):
    series = [(GREY, "tissue"), (np.full((9, 11), 77, "u1"), name)]
    with tifffile.TiffWriter("a.ome.tif") as tiff:
        for pixels, title in series[:: -1 if label_first else 1]:
            tiff.write(pixels, metadata={"Name": title, "PhysicalSizeX": pixels.shape[1]})
    uuids = [uuids_of("a.ome.tif")]
    for kind in KINDS:
        uuids.append(uuids_of(path := rewrite("a.ome.tif", kind)))
        assert_changed("a.ome.tif", path)
        with tifffile.TiffFile(path) as tiff:
            assert ([each.kind for each in tiff.series], len(tiff.pages)) == (["ome"], 1)
            assert name not in tiff.ome_metadata
            assert 'PhysicalSizeX="30"' in tiff.ome_metadata
    assert len(set.union(*uuids)) == 4


def test_the_files_of_an_ome_set_still_name_each_other():
    listed = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )
    sizes = 'SizeX="30" SizeY="20" SizeZ="2" SizeC="1" SizeT="1" DimensionOrder="XYZCT" Type="uint8"'
    for z in range(2):
        xml = f'<OME UUID="urn:uuid:{z}"><Image ID="Image:0"><Pixels {sizes}>{listed}</Pixels></Image></OME>'
        tifffile.imwrite(f"{z}.ome.tif", BYTES[0, 0, z], description=xml, metadata=None, ome=False)
        path = rewrite(f"{z}.ome.tif")
        assert_changed(f"{z}.ome.tif", rewrite(f"{z}.ome.tif", "sd"))
    assert np.array_equal(tifffile.imread(path), BYTES[0, 0, :2] // 2 + 1)
    assert not uuids_of(path) & uuids_of("1.ome.tif")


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
    "write",
    [
        thumbnail_first,
        pyramid,
        saved(GREY, colormap=RAMP),
        saved(BYTES[0, 0], colormap=RAMP, metadata=None),
        saved(DEEP[0, 0], photometric="separated", planarconfig="separate"),
        saved(COLOUR, photometric="cielab"),
    ],
)
def test_a_tiff_loses_its_reduced_copies_and_other_colours_become_rgb(write, kind):
    write("a.tif")
    assert_changed("a.tif", path := rewrite("a.tif", kind))
    with tifffile.TiffFile(path) as tiff:
        assert {(page.aspage().imagewidth, page.aspage().subifds) for page in tiff.pages} == {(30, None)}


@every_kind
@pytest.mark.parametrize("options", [{"photometric": "minisblack"}, {"colormap": RAMP}])
@pytest.mark.parametrize("text", [None, "slide 7, 0.3 µm".encode()])
def test_a_tiff_keeps_its_descriptions_even_if_its_colours_are_converted(text, options, kind):
    tifffile.imwrite("a.tif", BYTES[0, 0], description=text, metadata={"pixel_size": 0.3}, **options)
    path = rewrite("a.tif", kind)
    assert_changed("a.tif", path)
    with tifffile.TiffFile(path) as tiff:
        assert tiff.shaped_metadata[0]["pixel_size"] == 0.3
        assert text is None or (tiff.pages.first.description == text.decode()) == (kind != "sd")


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def exif_of(image):
    exif = image.getexif()
    return {code: exif.get_ifd(code) if code in (0x8769, 0x8825) else exif[code] for code in exif}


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
    path = rewrite(original, kind)
    assert_changed(original, path, tolerance=4 * (path.suffix == ".jpg"))
    if kind == "sd":
        assert not {"Make", "ExifTag", "GPSTag", "InterColorProfile"} & set(tags := first_page(path))
        assert suffix == "webp" or np.divide(*tags["YResolution"]) == pytest.approx(300, rel=1e-4)
        with Image.open(path) as image:
            assert (image.mode, image.n_frames) == ("F", 3)
    elif path.suffix == ".tif":
        tags = first_page(path)
        found = tags["Make"], tags["Orientation"], tags["ExifTag"]["ISOSpeedRatings"], tags["GPSTag"]["GPSLatitudeRef"]
        assert (*found, tags["InterColorProfile"]) == ("Maker", 6, 800, "N", PROFILE)
        assert suffix == "tif" or tags["ImageDescription"] == "0.3 µm"  # into a TIFF, Pillow saved it as "??"
        assert suffix == "webp" or np.divide(*tags["YResolution"]) == pytest.approx(300, rel=1e-4)
    else:
        with Image.open(original) as old, Image.open(path) as new:
            assert (new.size, new.info | {"exif": 0}) == (old.size, old.info | {"exif": 0})
            assert exif_of(new) == exif_of(old)


@pytest.mark.parametrize("samples", [GREY, COLOUR, np.dstack(BYTES[0, 0]), DEEP[0, 0, 0], np.dstack(DEEP[0, 0])])
def test_a_png_keeps_its_gamma_text_and_alpha(samples):
    content = imagecodecs.png_encode(samples)
    extra = chunk(b"gAMA", struct.pack(">I", 100000)) + chunk(b"tEXt", b"Title\0cells")
    extra += chunk(b"sCAL", b"\x012e-7\x003e-7")
    Path("a.png").write_bytes(content[:33] + extra + content[33:])
    path = rewrite("a.png")
    assert_changed("a.png", path)
    with Image.open(path) as image:
        assert (image.info["gamma"], image.info["Title"]) == (1, "cells")
    assert np.array_equal(
        np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))[..., 3:], np.atleast_3d(samples)[..., 3:]
    )
    notes = json.loads(first_page(rewrite("a.png", "sd"))["ImageDescription"])["original"]
    assert (notes["gamma"], notes["sCAL"]) == (1, "\x012e-7\x003e-7")
    assert "Title" not in notes


SECRET = np.random.default_rng(1).bytes(600)
BASE64 = base64.encodebytes(SECRET).decode()
XMP = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><xmpGImg:image>{BASE64}</xmpGImg:image></x:xmpmeta>'.encode()


def exif_with_thumbnail():
    """The first directory has the maker, and points on to the thumbnail's."""
    first = struct.pack("<HHHI4sI", 1, 271, 2, 4, b"Mak\0", 26)
    second = struct.pack("<HHHIIHHIII", 2, 513, 4, 1, 56, 514, 4, 1, len(SECRET), 0)
    return b"Exif\0\0II*\0\x08\0\0\0" + first + second + SECRET


def exif_with(code, value):
    exif = Image.Exif()
    exif[0x8769] = {code: value, 0x8827: 800}
    return exif.tobytes()


def photo(suffix, **options):
    def write():
        Image.fromarray(COLOUR).save(path := f"a.{suffix}", **options)
        return path

    return write


def spliced(suffix, extra):
    def write():
        Image.fromarray(COLOUR).save(stream := io.BytesIO(), {"jpg": "JPEG", "png": "PNG"}[suffix])
        start = {"jpg": 20, "png": 33}[suffix]
        Path(path := f"a.{suffix}").write_bytes(stream.getvalue()[:start] + extra + stream.getvalue()[start:])
        return path

    return write


def segment(number, data):
    return bytes([255, 0xE0 + number]) + (len(data) + 2).to_bytes(2) + data


def tiff_with(**options):
    return lambda: tifffile.imwrite("a.tif", GREY, **options) or "a.tif"


def ome_with(xml):
    def write():
        tifffile.imwrite("a.tif", GREY, ome=True)
        old = tifffile.tiffcomment("a.tif").replace("</Image>", '<AnnotationRef ID="Annotation:0"/></Image>')
        tifffile.tiffcomment("a.tif", old.replace("</OME>", f"{xml}</OME>"))
        return "a.tif"

    return write


def dicom_with(*elements):
    def write():
        dataset = pydicom.dcmread(shipped("MR_small.dcm"))
        for tag, vr, value in elements:
            if vr == "SQ":
                (inner := pydicom.Dataset()).add_new(*value)
            dataset.add_new(tag, vr, [inner] if vr == "SQ" else value)
        dataset.save_as("a.dcm")
        return "a.dcm"

    return write


def commented_pgm():
    comments = "".join(f"# {line}\n" for line in BASE64.splitlines())
    Path("a.pgm").write_bytes(f"P5\n{comments}30 20 255\n".encode() + GREY.tobytes())
    return "a.pgm"


MAKER = (0x00290010, "LO", "A MAKER")
CARRIERS = {
    **{f"{each}, EXIF's thumbnail": photo(each, exif=exif_with_thumbnail()) for each in ("jpg", "png", "webp")},
    **{f"{each}, a maker's note": photo(each, exif=exif_with(0x927C, SECRET)) for each in ("jpg", "png", "tif")},
    **{f"{each}, XMP": photo(each, xmp=XMP) for each in ("jpg", "webp")},
    **{f"{each}, a comment": photo(each, comment=BASE64.encode()) for each in ("jpg", "gif")},
    "pgm, a comment": commented_pgm,
    **{f"jpg, APP{number}": spliced("jpg", segment(number, b"JFXX\0" + SECRET)) for number in (0, 2, 11, 13)},
    **{f"png, {name}": spliced("png", chunk(name.encode(), SECRET)) for name in ("dSIG", "caBX", "mkTS", "prVw")},
    "png, text": spliced("png", chunk(b"tEXt", b"Preview\0" + BASE64.encode())),
    **{f"tif, {code}": tiff_with(extratags=[(code, 7, 600, SECRET)]) for code in (37724, 34377, 50341, 65001)},
    "tif, XMP": tiff_with(extratags=[(700, 1, len(XMP), XMP)]),
    "tif, text": tiff_with(extratags=[(65000, "s", 0, BASE64)]),
    "tif, JSON": tiff_with(metadata={"preview": BASE64}),
    "ImageJ's overlay": tiff_with(imagej=True, metadata={"Overlays": [SECRET], "ROI": SECRET}),
    "OME's annotation": ome_with(
        f'<StructuredAnnotations><FileAnnotation ID="Annotation:0"><BinData>{BASE64}</BinData></FileAnnotation>'
        "</StructuredAnnotations>"
    ),
    "DICOM's icon": dicom_with(("IconImageSequence", "SQ", ("PixelData", "OB", SECRET))),
    "DICOM's private icon": dicom_with(MAKER, (0x00291010, "SQ", ("PixelData", "OB", SECRET))),
    "DICOM's private block": dicom_with(MAKER, (0x00291010, "OB", SECRET)),
    "DICOM's overlay": dicom_with((0x60003000, "OW", SECRET)),
    "DICOM's signature": dicom_with(("DigitalSignaturesSequence", "SQ", ("Signature", "OB", SECRET))),
}


@pytest.mark.parametrize("name", CARRIERS)
def test_nothing_that_could_hold_a_picture_is_carried(name):
    def has_secret(path):
        return any(each in Path(path).read_bytes() for each in (SECRET[100:120], BASE64[80:120].encode()))

    assert has_secret(original := CARRIERS[name]())
    for kind in KINDS:
        assert not has_secret(path := rewrite(original, kind))
        assert b"Annotation:0" not in path.read_bytes()
        assert_changed(original, path, tolerance=4 * (path.suffix == ".jpg"))


def test_what_names_the_old_file_goes():
    stale = chunk(b"tIME", bytes([7, 208, 1, 1, 0, 0, 0])) + chunk(b"tEXt", b"signature\0abc123")
    assert not re.search(b"tIME|abc123", rewrite(spliced("png", stale)()).read_bytes())
    with Image.open(rewrite(photo("jpg", exif=exif_with(0xA420, "abc123"))())) as image:
        assert image.getexif().get_ifd(0x8769) == {0x8827: 800}
    old = [("InstanceCreationDate", "DA", "20000101"), ("InstanceCreatorUID", "UI", "1.2"), MAKER]
    old += [("ConcatenationUID", "UI", "1.3"), ("InConcatenationNumber", "US", 2), (0x00291010, "DS", "1000")]
    derived = pydicom.dcmread(rewrite(dicom_with(*old)()))
    assert [tag for tag, *_ in old if tag in derived] == [MAKER[0], 0x00291010]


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
    path = rewrite(original)
    assert timing_of(path) == timing_of(original)
    for (old,), (new,) in [[[stack.frames() for stack in read_stacks(file)] for file in (original, path)]]:
        for before, after in zip(old, new, strict=True):
            is_shown = np.broadcast_to(True if before.alpha is None else before.alpha > 0, before.pixels.shape)
            assert np.array_equal((after.pixels != 0) & (after.alpha is None or after.alpha > 0), is_shown)
            assert np.array_equal(after.pixels[is_shown], before.pixels[is_shown] // 2 + 1)
    assert "500, 1000" in first_page(rewrite(original, "sd"))["ImageDescription"].replace(".0", "")


def test_a_photo_in_inks_loses_their_profile():
    Image.fromarray(COLOUR).convert("CMYK").save("a.jpg", icc_profile=PROFILE)
    assert b"ICC_PROFILE" not in rewrite("a.jpg").read_bytes()


@every_kind
def test_netpbm_bmp_and_arrays(kind):
    Path("a.pgm").write_text("P2 # mine\n30 20 4095\n" + " ".join(map(str, (DEEP[0, 0, 0] >> 4).flat)))
    Image.fromarray(COLOUR).save("b.bmp", dpi=(100, 200))
    np.save("c.npy", DEEP[0].astype(">u2"))
    np.savez_compressed("d.npz", labels=[1, 2, 3, 4], images=BYTES[0, 0], masks=BYTES[0, 1], notes=np.array([{}]))
    for original in ("a.pgm", "b.bmp", "c.npy", "d.npz"):
        path = rewrite(original, kind)
        assert_changed(original, path)
        assert values_of(path)[0].dtype == (values_of(original)[0].dtype if kind == "same" else "f4")
    with np.load(path) as archive:
        assert archive.files == (["images"] if kind == "sd" else ["labels", "images", "notes"])


def test_no_two_outputs_share_a_name():
    names = [
        Path(name) for name in ("a.png", "a.tif", "a.jpg", "b.png", "IM.1", "IM.2", "c.npy", "b2.sd.tif", "b2.png")
    ]
    outputs = output_names(names)
    assert outputs[3] == {"same": Path("b.png"), "float": Path("b.tif"), "sd": Path("b.sd.tif")}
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
        path = rewrite(original, change=lambda values: values[..., ::-1])
        assert np.array_equal(values_of(path)[0], values_of(original)[0][..., ::-1]), original


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_derived_dicom_has_no_error_that_its_source_lacked():
    def errors(path):
        output = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr
        return {line for line in output.splitlines() if "Error" in line}

    for original in dicom_files():
        assert errors(rewrite(original)) <= errors(original), original
    spoiled = pydicom.dcmread(shipped("CT_small.dcm"))
    spoiled.ImageType[0] = "RESTORED"
    spoiled.save_as("spoiled.dcm")
    assert errors("spoiled.dcm") - errors(shipped("CT_small.dcm"))


def test_a_derived_dicom_cannot_be_taken_for_its_source_or_for_another():
    def derived(path, recipe, shift):
        return pydicom.dcmread(rewrite(path, change=lambda values: values + shift, recipe=recipe))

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
    assert pydicom.dcmread(rewrite("a.dcm")).LossyImageCompression == "01"
    assert "LossyImageCompression" not in pydicom.dcmread(rewrite(shipped("MR_small_jp2klossless.dcm")))


@pytest.mark.parametrize("kind", ["float", "sd"])
def test_a_dicoms_floats_are_a_tiff_with_its_geometry_and_no_patient(kind):
    dataset = pydicom.dcmread(shipped("CT_small.dcm"))
    dataset.PixelSpacing = [0.5, 0.25]
    dataset.save_as("a.dcm")
    path = rewrite("a.dcm", kind)
    assert np.array_equal(tifffile.imread(path), (dataset.pixel_array - 1024) // 2 + 1)
    with tifffile.TiffFile(path) as tiff:
        assert tiff.pages.first.get_resolution("millimeter") == pytest.approx((4, 2))
    assert dataset.PatientID.encode() not in path.read_bytes()
