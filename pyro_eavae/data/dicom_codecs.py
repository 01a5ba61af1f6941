"""A decoding plug-in for pydicom, on imagecodecs: libjpeg-turbo, CharLS and OpenJPEG are all permissively licensed."""

from functools import cache

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

LABEL = "pyro-eavae"
JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
JPEG_2000 = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)


@cache
def plugin_for(syntax: uid.UID) -> str:
    """The name to give pydicom as `decoding_plugin`. It is empty where pydicom needs no help."""
    if not is_available(syntax):
        return ""
    get_decoder(syntax).add_plugin(LABEL, (__name__, decode_frame.__name__))
    return LABEL


def is_available(syntax: str) -> bool:
    return syntax in (*JPEG, *JPEG_LS, *JPEG_2000)


def decode_frame(content: bytes, runner: DecodeRunner) -> bytes:
    if runner.transfer_syntax in JPEG_2000:
        pixels = imagecodecs.jpeg2k_decode(content, planar=False)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # OpenJPEG has undone these
            runner.set_option("photometric_interpretation", "RGB")
    elif runner.transfer_syntax in JPEG_LS:
        pixels = imagecodecs.jpegls_decode(content)
        # pydicom looks for the sign in the stream's top bit, which may lie above the stored ones.
        runner.set_option("jls_precision", min(runner.get_option("jls_precision"), runner.bits_stored))
    else:
        pixels = _decode_jpeg(content, runner)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", int(pixels.shape != (runner.rows, runner.columns, 3)))
    return pixels.astype(runner.pixel_dtype).tobytes()


def _decode_jpeg(content: bytes, runner: DecodeRunner) -> np.ndarray:
    """The components as they are stored: pydicom converts colours, by what the data set says they are."""
    space = "RGB" if runner.samples_per_pixel == 3 else None
    return imagecodecs.jpeg_decode(content, colorspace=space, outcolorspace=space)
