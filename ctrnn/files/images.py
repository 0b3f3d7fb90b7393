"""Reading and writing images as arrays of pixel levels."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from ctrnn.core.atomic import write_atomically

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pbm", ".pgm", ".ppm")
MAX_PIXELS = 2**27  # in all the images together
MAX_16_BIT_LEVEL = 65_535
TIFF_SUFFIXES = (".tif", ".tiff")
# Levels of these types are measurements: they have no white level, and are never rescaled.
UNSCALED_DTYPES = tuple(map(np.dtype, ["int8", "int16", "int32", "uint32", "float32"]))
_MIN_KNOWN_OPACITY = 0.5  # a more transparent pixel of a cue is unknown
# Pillow's other formats include some that start an external program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_WHITE_LEVELS = {np.dtype(np.uint8): 255, np.dtype(np.uint16): MAX_16_BIT_LEVEL}
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601
_TIFF_WHITE_IS_ZERO, _TIFF_RGB, _TIFF_SEPARATE_PLANES = 0, 2, 2


class _Pixels(NamedTuple):
    levels: np.ndarray  # (height, width, 1 or 3), upright and in the file's own type
    opacity: np.ndarray  # (height, width, 1), from 0 to 1


def is_image_path(path: Path) -> bool:
    """Return whether a path is a directory or has the extension of an image."""
    return path.is_dir() or path.suffix.lower() in SUFFIXES


def list_images(path: Path) -> list[Path]:
    """Return the images in a directory in natural order (2 before 10), and warn about other entries."""
    if not path.is_dir():
        return [path]
    entries = sorted((entry for entry in path.iterdir() if entry.name[0] != "."), key=_get_sort_key)
    images = [entry for entry in entries if entry.suffix.lower() in SUFFIXES and entry.is_file()]
    if not images:
        raise ValueError(
            f"the directory {path} holds no images ({', '.join(SUFFIXES)}); subdirectories are not read"
        )
    if ignored := [entry.name for entry in entries if entry.suffix.lower() not in SUFFIXES or entry.is_dir()]:
        listed = ", ".join(ignored[:5]) + ", ..." * (len(ignored) > 5)
        warnings.warn(f"ignored files in {path} that are not images: {listed}", stacklevel=2)
    return images


def read_patterns(paths: Sequence[Path]) -> np.ndarray:
    """Read images of one size, with the levels that the files hold. Transparent pixels become white.

    Args:
        paths: The images. Those of 8 bits are scaled up if others have 16.

    Returns:
        Shape (K, height, width), with a last axis of 3 if any image has colour.

    Raises:
        ValueError: If a file is not an image, or the images differ in size or in the kind of their levels.
    """
    images = _read_images(paths)
    white_levels = [_WHITE_LEVELS.get(image.levels.dtype) for image in images]
    if any(white_levels) and not all(white_levels):
        index = next(k for k, white in enumerate(white_levels) if bool(white) != bool(white_levels[0]))
        raise ValueError(
            f"the levels of {paths[index]} ({images[index].levels.dtype}) and of {paths[0]} "
            f"({images[0].levels.dtype}) have no common scale; save all images with one type"
        )
    dtype = np.result_type(*{image.levels.dtype for image in images})
    patterns = np.empty((len(images), *images[0].levels.shape[:2], 3), dtype)
    for pattern, (levels, opacity), image_white in zip(patterns, images, white_levels, strict=True):
        if image_white:
            white = _WHITE_LEVELS[dtype]
            levels = np.rint(white - (image_white - levels) * np.float32(white // image_white) * opacity)
        pattern[...] = levels
    is_grey = np.array_equal(patterns[..., :2], patterns[..., 1:], equal_nan=True)
    return patterns[..., 0] if is_grey else patterns


def read_cues(paths: Sequence[Path], colour: bool, black: float = 0, white: float = 255) -> np.ndarray:
    """Read images of one size as floats. Transparent pixels become NaN.

    Args:
        paths: The images.
        colour: Whether to return three channels, or one grey level.
        black: The value for level 0 of an unsigned image of 8 or 16 bits. Other types keep their values.
        white: The value for the highest level of such an image.

    Returns:
        Shape (K, height, width), with a last axis of 3 if `colour`.

    Raises:
        ValueError: If a file is not an image, or the images differ in size.
    """
    cues = []
    for levels, opacity in _read_images(paths):
        values = levels.astype(np.float64)
        if not colour and levels.shape[2] == 3:
            values = values @ _LUMA_WEIGHTS[:, None]
            values = values if levels.dtype.kind == "f" else np.rint(values)
        if image_white := _WHITE_LEVELS.get(levels.dtype):
            values = black + values * (white - black) / image_white
        values = np.where(opacity < _MIN_KNOWN_OPACITY, np.nan, values)
        cues.append(np.broadcast_to(values, (*values.shape[:2], 3)) if colour else values[..., 0])
    return np.stack(cues)


def write_image(path: Path, levels: np.ndarray) -> None:
    """Write an image atomically, in the type of `levels`.

    Args:
        path: The file, whose extension selects the format.
        levels: Shape (height, width) or (height, width, 3). Every format holds uint8, PNG also uint16, and
            TIFF also `UNSCALED_DTYPES`.
    """
    image_format = Image.registered_extensions()[path.suffix.lower()]
    with write_atomically(path) as file:
        if levels.dtype == np.uint8:
            Image.fromarray(levels).save(file, image_format, lossless=True)
        else:
            import imagecodecs

            encode = imagecodecs.png_encode if image_format == "PNG" else imagecodecs.tiff_encode
            file.write(encode(np.ascontiguousarray(levels)))


def _read_images(paths: Sequence[Path]) -> list[_Pixels]:
    images: list[_Pixels] = []
    for path in paths:
        images.append(_read_image(path, MAX_PIXELS // len(paths)))
        size, first_size = (f"{levels.shape[1]}×{levels.shape[0]}" for levels, _ in (images[-1], images[0]))
        if size != first_size:
            raise ValueError(
                f"images must all have the same size, but {path} is {size} and {paths[0]} is {first_size}"
            )
    return images


def _read_image(path: Path, max_pixels: int) -> _Pixels:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > max_pixels:
                raise ValueError(
                    f"images of this size would exceed the limit of {MAX_PIXELS:,} pixels in total"
                )
            # A camera's MPO is one photo.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise ValueError("it has several frames; save each as a separate image")
            channels = np.atleast_3d(_decode_channels(path, image))
    except (
        OSError,
        SyntaxError,
        ValueError,
        RuntimeError,
        IndexError,
        Image.DecompressionBombError,
    ) as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from None
    if channels.shape[2] in (1, 3) or channels.dtype not in _WHITE_LEVELS:
        return _Pixels(channels[..., :3], np.broadcast_to(np.float32(1), (*channels.shape[:2], 1)))
    return _Pixels(channels[..., :-1], channels[..., -1:] / np.float32(_WHITE_LEVELS[channels.dtype]))


def _decode_channels(path: Path, image: Any) -> np.ndarray:
    """Return grey or RGB levels, upright, and after them the alpha channel if there is one."""
    if image.format == "PNG" and ";16" in image.tile[0][3]:
        import imagecodecs  # Pillow keeps 8 bits of a colour, and wraps or clips other types

        return _orient_upright(imagecodecs.png_decode(path.read_bytes()), image)
    if image.format == "TIFF" and _is_deep_tiff(image.tag_v2):
        return _orient_upright(_decode_tiff(path, image.tag_v2), image)
    if image.mode.startswith(("I", "F")):  # PGM of 16 bits, or PFM
        return np.asarray(image, np.float32 if image.mode == "F" else np.uint16)
    return np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))


def _is_deep_tiff(tags: Any) -> bool:
    is_unsigned = set(tags.get(Tag.SampleFormat, [1])) == {1}
    is_grey_or_rgb = tags.get(Tag.PhotometricInterpretation, 0) <= _TIFF_RGB
    return is_grey_or_rgb and (max(tags.get(Tag.BitsPerSample, [1])) >= 16 or not is_unsigned)


def _decode_tiff(path: Path, tags: Any) -> np.ndarray:
    import imagecodecs

    channels = imagecodecs.tiff_decode(path.read_bytes())
    if channels.ndim == 3 and tags.get(Tag.PlanarConfiguration) == _TIFF_SEPARATE_PLANES:
        channels = np.moveaxis(channels, 0, -1)
    if tags.get(Tag.ExtraSamples) == (0,):  # a fourth channel that is not alpha
        channels = channels[..., :-1]
    is_inverted = tags.get(Tag.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO
    return (
        _WHITE_LEVELS[channels.dtype] - channels
        if is_inverted and channels.dtype in _WHITE_LEVELS
        else channels
    )


def _orient_upright(channels: np.ndarray, image: Image.Image) -> np.ndarray:
    """Apply the EXIF orientation, which numbers the eight combinations of a transpose and two flips."""
    orientation = image.getexif().get(Tag.Orientation, 1)
    channels = channels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else channels
    return channels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _get_sort_key(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", path.name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name
