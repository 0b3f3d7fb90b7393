import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

import ctrnn
from ctrnn.files import images
from tests.cli.running import run_command

COLOURS = np.random.default_rng(0).integers(0, 2**16, (2, 3, 3)).astype(np.uint16)


def write_png(path, levels, colour_type, chunks=()):
    """Write 16 bits a channel, as the PNG specification defines it."""
    header = struct.pack(">IIBBBBB", levels.shape[1], levels.shape[0], 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    parts = [(b"IHDR", header), *chunks, (b"IDAT", rows), (b"IEND", b"")]
    encoded = (struct.pack(">I", len(d)) + k + d + struct.pack(">I", zlib.crc32(k + d)) for k, d in parts)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded))
    return path


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint16", "uint32", "float32"])
def test_tiff_keeps_its_levels(tmp_path, dtype):
    limits = np.finfo(dtype) if dtype == "float32" else np.iinfo(dtype)
    levels, path = np.array([[limits.min, 0, 5], [limits.max, 1, 100]], dtype), tmp_path / "scan.tif"
    path.write_bytes(imagecodecs.tiff_encode(levels, compression="lzw"))
    np.testing.assert_array_equal(images.read_patterns([path])[0], levels)
    np.testing.assert_array_equal(images.read_cues([path], False, 0, 65_535)[0], levels)


def test_48_bit_colour_is_read_and_written(tmp_path):
    paths = [
        write_png(tmp_path / "a.png", COLOURS, 2),
        *(tmp_path / name for name in ("b.png", "c.tif", "d.tif")),
    ]
    for path in paths[1:3]:
        images.write_image(path, COLOURS)
    planes = np.ascontiguousarray(np.moveaxis(COLOURS, 2, 0))
    paths[3].write_bytes(imagecodecs.tiff_encode(planes, photometric="rgb", planarconfig="separate"))
    np.testing.assert_array_equal(images.read_patterns(paths), [COLOURS] * 4)


def test_16_bit_transparency_and_inversion_are_applied(tmp_path):
    keyed = write_png(
        tmp_path / "key.png", np.array([[0, 300, 65_535]]), 0, [(b"tRNS", struct.pack(">H", 300))]
    )
    alpha = write_png(tmp_path / "alpha.png", np.array([[[0, 65_535], [300, 0], [65_535, 65_535]]]), 4)
    np.testing.assert_array_equal(images.read_cues([keyed, alpha], False), [[[0, np.nan, 255]]] * 2)
    Image.fromarray(np.array([[0, 1000]], np.uint16)).save(tmp_path / "negative.tif", tiffinfo={262: 0})
    assert images.read_patterns([tmp_path / "negative.tif"]).tolist() == [[[65_535, 64_535]]]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_image_follows_exif_orientation(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(COLOURS[..., 0])
    image.save(tmp_path / name, exif=exif)
    image.info["exif"] = exif.tobytes()
    np.testing.assert_array_equal(images.read_patterns([tmp_path / name])[0], ImageOps.exif_transpose(image))


def test_mixed_depths_need_a_common_scale(tmp_path):
    paths = [tmp_path / f"{index}.{suffix}" for index, suffix in enumerate(["tif", "pgm", "tif"])]
    for path, dtype in zip(paths, ["uint8", "uint16", "int32"], strict=True):
        Image.fromarray(np.array([[1, 255]], dtype)).save(path)
    assert images.read_patterns(paths[:2]).tolist() == [[[257, 65_535]], [[1, 255]]]
    with pytest.raises(ValueError, match="no common scale"):
        images.read_patterns(paths)


def store_scans(capsys, tmp_path, scans):
    """Store arrays as TIFF images, and return the paths of the memory and of their directory."""
    (directory := tmp_path / "scans").mkdir()
    for index, scan in enumerate(scans):
        (directory / f"{index}.tif").write_bytes(imagecodecs.tiff_encode(scan))
    assert run_command(capsys, "store", directory, "-o", tmp_path / "memory.npz")[0] == 0
    return tmp_path / "memory.npz", directory


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("int8", -128, 127),
        ("int16", -1000, 3000),
        ("int32", -1000, 900_000),
        ("int32", 0, 4095),
        ("uint32", 0, 4_000_000),
        ("float32", -0.5, 2.5),
    ],
)
def test_recall_keeps_the_type_and_levels_of_stored_images(tmp_path, capsys, dtype, low, high):
    scans = np.random.default_rng(0).uniform(low, high, (3, 4, 4)).astype(dtype)
    memory_path, directory = store_scans(capsys, tmp_path, scans)
    assert run_command(capsys, "recall", memory_path, directory, "-o", tmp_path / "out")[0] == 0
    recalled = np.array([imagecodecs.imread(tmp_path / f"out/{index}.tif") for index in range(3)])
    assert recalled.dtype == dtype
    np.testing.assert_allclose(recalled, scans, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("low", "is_scaled"), [(0, False), (-1000, True)])
def test_recall_warns_if_png_cannot_hold_the_levels(tmp_path, capsys, low, is_scaled):
    scans = np.random.default_rng(0).integers(low, 3000, (3, 4, 4)).astype(np.int16)
    memory_path, directory = store_scans(capsys, tmp_path, scans)
    _, _, stderr = run_command(capsys, "recall", memory_path, directory / "1.tif", "-o", tmp_path / "out.png")
    assert ("write a .tif file" in stderr) == is_scaled
    expected = np.rint((scans[1] - float(scans.min())) * 255 / np.ptp(scans)) if is_scaled else scans[1]
    np.testing.assert_array_equal(Image.open(tmp_path / "out.png"), expected)


def test_signed_arrays_from_python_are_recalled_as_8_bit_images(tmp_path, capsys):
    patterns = np.random.default_rng(0).choice(np.int8([-1, 1]), (3, 4, 4))
    ctrnn.save(ctrnn.store(patterns), tmp_path / "memory.npz")
    np.save(tmp_path / "cues.npy", patterns)
    (tmp_path / "out").mkdir()
    run_command(capsys, "recall", tmp_path / "memory.npz", tmp_path / "cues.npy", "-o", tmp_path / "out")
    np.testing.assert_array_equal(Image.open(tmp_path / "out/1.png"), 255 * (patterns[0] > 0))
