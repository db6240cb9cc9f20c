"""Labels, deep samples and grids, which reach the model and come back as the file has them."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pytest
import soundfile
from PIL import Image, ImageCms, ImageOps

from tests.cli.test_media import AFFINE, PHOTO, SAME, SOUND, VOXELS, pixels, save_volume

RANDOM = np.random.default_rng(1)
CLASSES = RANDOM.integers(0, 4, (6, 10), np.uint8)
PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0]
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def save_deep_png(name, samples, **chunks):
    """By hand, so that it does not depend on the library that reads it."""
    height, width, channels = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, [0, 4, 2, 6][channels - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    data = b"\x89PNG\r\n\x1a\n"
    for kind, body in {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}.items():
        named = kind.encode() + body
        data += struct.pack(">I", len(body)) + named + struct.pack(">I", zlib.crc32(named))
    Path(name).write_bytes(data)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("between", ["b.png", "b.tif"])
def test_16_bits_are_kept_in_and_out(run, channels, between):
    deep, model = RANDOM.integers(0, 2**16, (6, 10, channels)), f"float[h, w, {channels}] x"
    save_deep_png("a.png", deep, iCCP=b"sRGB\0\0" + zlib.compress(PROFILE))
    assert run(model, SAME, f"--inputs a.png --outputs {between} --outputs y.npy")[0] == 0
    np.testing.assert_allclose(np.load("y.npy"), deep / 65535, atol=1e-6)
    np.testing.assert_array_equal(np.atleast_3d(imagecodecs.imread(between)), deep)
    if channels != 2:  # Pillow opens no such TIFF, and takes such a PNG for RGBA
        assert Image.open(between).info["icc_profile"] == PROFILE
        assert run(model, SAME, f"--inputs {between} --outputs z.npy")[0] == 0
        np.testing.assert_array_equal(np.load("z.npy"), np.load("y.npy"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_picture_is_turned_upright(run, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    save_deep_png("a.png", PHOTO.astype(int) * 257, eXIf=exif.tobytes()[6:])
    run("uint8[h, w, 3] x", SAME, "--inputs a.png --outputs y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), ImageOps.exif_transpose(Image.open("a.png")))


def test_a_deep_tiff_that_is_stored_by_planes(run):
    deep = RANDOM.integers(0, 2**16, (3, 6, 10), np.uint16)
    settings = {"photometric": "rgb", "planarconfig": "separate", "compression": "lzw"}
    Path("a.tiff").write_bytes(imagecodecs.tiff_encode(deep, **settings))
    run("uint16[3, h, w] x", SAME, "--inputs a.tiff --outputs y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), deep)


@pytest.mark.parametrize("name", ["a.tif", "a.TIFF", "a.webp"])
def test_a_photo_in_another_format(run, name):
    Image.fromarray(PHOTO).save(name, lossless=True)
    assert run("float[1, 3, h, w] x", SAME, f"--inputs {name} --outputs b{name}")[0] == 0
    np.testing.assert_array_equal(pixels(f"b{name}"), PHOTO)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int16, np.int8])
def test_measurements_in_a_tiff_are_not_scaled(run, dtype):
    depths = RANDOM.uniform(-99, 99, (6, 10)).astype(dtype)
    Path("a.tif").write_bytes(imagecodecs.tiff_encode(depths))
    assert run("float[1, 1, h, w] x", SAME, "--inputs a.tif --outputs b.tif")[0] == 0
    np.testing.assert_array_equal(pixels("b.tif"), depths)


@pytest.mark.parametrize("name", ["a.tif", "a.webp", "a.png"])
def test_a_stack_of_pictures_is_not_cut_to_its_first(run, name):
    Image.fromarray(PHOTO).save(name, save_all=True, append_images=[Image.fromarray(~PHOTO)])
    assert "holds 2 pictures" in run("float[3, h, w] x", SAME, f"--inputs {name}")[1]


def save_classes(name):
    image = Image.fromarray(CLASSES)
    image.putpalette(PALETTE)
    image.save(name)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize(
    "type_", ["int64[1, 1, h, w]", "int32[n, h, w]", "uint8[1, h, w]", "bool[h, w]"]
)
def test_a_palettes_classes_reach_a_model_of_integers(run, type_, name):
    save_classes(name)
    assert run(f"{type_} x", SAME, f"--inputs {name} --outputs y.npy")[0] == 0
    result = np.load("y.npy")
    np.testing.assert_array_equal(result.squeeze(), CLASSES.astype(result.dtype))


def test_labels_keep_their_palette_and_are_resized_without_new_classes(run):
    save_classes("a.png")
    run("int64[1, 1, 12, 20] x", SAME, "--inputs a.png --outputs b.png --resize")
    np.testing.assert_array_equal(pixels("b.png"), CLASSES.repeat(2, 0).repeat(2, 1))
    assert Image.open("b.png").getpalette()[:12] == PALETTE


@pytest.mark.parametrize(
    ("labels", "name"),
    [
        (CLASSES > 1, "a.png"),
        (CLASSES, "a.png"),
        (CLASSES.astype(np.uint16), "a.png"),
        (CLASSES * np.uint16(300), "a.png"),
        (CLASSES * np.int32(484682471) - 1, "a.tif"),
    ],
    ids=["1 bit", "8 bits", "small in 16 bits", "16 bits", "32 bits"],
)
def test_labels_of_any_depth_go_in_and_out(run, labels, name):
    Image.fromarray(labels).save(name)
    line = f"--inputs {name} --outputs y.npy --outputs b{name}"
    assert run("int64[1, 1, h, w] x", SAME, line)[0] == 0
    np.testing.assert_array_equal(np.load("y.npy")[0, 0], labels)
    np.testing.assert_array_equal(pixels(f"b{name}"), labels)


def test_a_mask_of_zeros_and_ones_is_not_taken_for_black(run):
    Image.fromarray(CLASSES % 2).save("a.png")
    run("bool[1, 1, h, w] x", SAME, "--inputs a.png --outputs y.npy")
    np.testing.assert_array_equal(np.load("y.npy")[0, 0], CLASSES % 2)


@pytest.mark.parametrize(("label", "name"), [(-1, "b.png"), (70000, "b.png"), (3, "b.jpg")])
def test_labels_that_a_format_would_change_are_refused(run, label, name):
    np.save("x.npy", np.full((1, 1, 4, 4), label))
    status, text = run("int64[1, 1, h, w] x", SAME, f"--inputs x.npy --outputs {name}")
    assert (status, "cannot hold labels" in text, Path(name).exists()) == (2, True, False)


def test_colours_are_not_taken_for_labels(run):
    Image.fromarray(PHOTO).save("a.png")
    assert "the model takes labels" in run("int64[1, 1, h, w] x", SAME, "--inputs a.png")[1]


@pytest.mark.parametrize(
    ("dtype", "type_"), [(np.int32, "int32"), (np.uint32, "int64"), (np.float64, "double")]
)
def test_large_ids_in_a_volume(run, dtype, type_):
    ids = (484682470 + VOXELS.astype(int)).astype(dtype)
    save_volume("a.nii", ids)
    assert run(f"{type_}[1, 1, d, h, w] x", SAME, "--inputs a.nii --outputs b.nii")[0] == 0
    np.testing.assert_array_equal(np.asarray(nibabel.load("b.nii").dataobj), ids)


TWO_VOLUMES = "float[1, 1, d, h, w] a, float[1, 1, d, h, w] b", "y = Add(a, b)"


@pytest.mark.parametrize(
    "turn", [[[0, -1], [1, -1], [2, 1]], [[2, 1], [0, -1], [1, 1]]], ids=["flipped", "permuted"]
)
def test_volumes_are_brought_to_the_orientation_of_the_first(run, turn):
    save_volume("a.nii")
    nibabel.load("a.nii").as_reoriented(turn).to_filename("b.nii")
    assert "turned" in run(*TWO_VOLUMES, "--inputs a=a.nii --inputs b=b.nii --outputs y.nii")[1]
    np.testing.assert_array_equal(nibabel.load("y.nii").get_fdata(), 2 * VOXELS)
    np.testing.assert_array_equal(nibabel.load("y.nii").affine, AFFINE)


@pytest.mark.parametrize(
    "change",
    [
        nibabel.affines.from_matvec(np.eye(3), [1, 0, 0]),
        np.diag([1, 1.1, 1, 1]),
        np.diag([-1, 1, 1, 1]),
    ],
    ids=["shifted", "stretched", "mirrored"],
)
def test_volumes_on_different_grids_are_refused(run, change):
    save_volume("a.nii")
    nibabel.Nifti1Image(VOXELS, AFFINE @ change).to_filename("b.nii")
    status, text = run(*TWO_VOLUMES, "--inputs a=a.nii --inputs b=b.nii")
    assert (status, "b.nii lies on another grid" in text) == (2, True)


@pytest.mark.parametrize(("given", "subtype"), [("a.flac", "PCM_24"), ("a.wav", "FLOAT")])
def test_flac_keeps_24_bits(run, given, subtype):
    fine = SOUND + 2**-20
    soundfile.write(given, fine, 8000, subtype)
    assert run("float[2, t] x", SAME, f"--inputs {given} --outputs b.flac")[0] == 0
    np.testing.assert_array_equal(soundfile.read("b.flac")[0], fine)


def test_any_model_of_integers_gets_the_range_of_int16(run):
    soundfile.write("a.wav", SOUND, 8000)
    run("int32[2, t] x", SAME, "--inputs a.wav --outputs y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), SOUND.T * 2**15)


@pytest.mark.parametrize(
    ("form", "subtype"),
    [
        *((form, "PCM_16") for form in ("WAV", "WAVEX", "RF64", "W64", "AIFF", "FLAC")),
        *(("WAV", subtype) for subtype in ("FLOAT", "PCM_24", "ULAW", "IMA_ADPCM")),
    ],
)
def test_a_sound_is_whole_or_is_an_error(run, form, subtype):
    soundfile.write("a.wav", np.tile(SOUND, (30, 1)), 8000, subtype, format=form)
    assert run("float[2, t] x", SAME, "--inputs a.wav")[0] == 0
    Path("a.wav").write_bytes(Path("a.wav").read_bytes()[: -9 if "ADPCM" in subtype else -1200])
    status, text = run("float[2, t] x", SAME, "--inputs a.wav")
    assert (status, "a.wav is damaged" in text) == (2, True)
