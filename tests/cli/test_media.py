"""Pictures, sounds and volumes through `kiln run`, saved as their users save them."""

import gzip
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import soundfile
from PIL import Image, ImageCms

RANDOM = np.random.default_rng(0)
PHOTO = RANDOM.integers(0, 256, (6, 10, 3), np.uint8)
SOUND = np.round(RANDOM.uniform(-0.9, 0.9, (400, 2)) * 128) / 128
VOXELS = RANDOM.integers(-500, 500, (6, 8, 10)).astype(np.int16)
AFFINE = np.array([[0, -2, 0, 30], [1.5, 0, 0, -20], [0, 0, 3, 7], [0, 0, 0, 1]])
SAME = "y = Identity(x)"


def resizing(*scales):
    return f's = Constant<value_floats={list(map(float, scales))}>() y = Resize(x, "", s)'


def pixels(path):
    return np.asarray(Image.open(path))


def save_volume(name, voxels=VOXELS, kind=nibabel.Nifti1Image):
    image = kind(voxels, AFFINE)
    image.set_qform(AFFINE, "scanner")
    image.header.set_xyzt_units("mm", "sec")
    image.header["descrip"] = "a scan"
    data = image.to_bytes()
    Path(name).write_bytes(gzip.compress(data) if name.lower().endswith(".gz") else data)


@pytest.mark.parametrize(
    ("type_", "scales"),
    [
        ("float[n, 3, h, w]", (1, 1, 2, 2)),
        ("float16[1, 3, 6, 10]", (1, 1, 2, 2)),
        ("float[n, h, w, 3]", (1, 2, 2, 1)),
        ("float[n, c, h, w]", (1, 1, 2, 2)),
        ("uint8[h, w, 3]", (2, 2, 1)),
        ("float[3, h, w]", (1, 2, 2)),
    ],
)
def test_an_upscaler_runs_from_photo_to_photo(run, type_, scales):
    Image.fromarray(PHOTO).save("IMG_1.PNG")
    status, text = run(f"{type_} x", resizing(*scales), "--inputs IMG_1.PNG --outputs big.png")
    assert (status, "0..255" in text) == (0, True)
    np.testing.assert_array_equal(pixels("big.png"), PHOTO.repeat(2, 0).repeat(2, 1))


def test_a_jpeg_is_turned_upright_and_keeps_its_profile(run):
    exif, ramp = Image.Exif(), Image.linear_gradient("L").resize((40, 24)).convert("RGB")
    exif[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    ramp.save("a.JPG", exif=exif, icc_profile=profile, quality=100)
    assert run("float[1, 3, h, w] x", SAME, "--inputs a.JPG --outputs b.jpeg")[0] == 0
    result = Image.open("b.jpeg")
    assert (result.format, result.info["icc_profile"], dict(result.getexif())) == (
        "JPEG",
        profile,
        {},
    )
    np.testing.assert_allclose(np.asarray(result, int), np.rot90(np.asarray(ramp), -1), atol=3)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("name", ["1.png", "L.png", "LA.png", "P.png", "RGBA.png", "CMYK.jpg"])
def test_every_mode_reaches_the_model_as_it_looks(run, name, channels):
    Image.fromarray(PHOTO).convert(Path(name).stem).save(name)
    assert run(f"float[h, w, {channels}] x", SAME, f"--inputs {name} --outputs y.npy")[0] == 0
    seen = Image.open(name).convert("RGBA").convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])
    np.testing.assert_allclose(np.load("y.npy"), np.atleast_3d(seen) / 255, atol=1e-6)


def test_alpha_goes_round_a_model_that_does_not_take_it(run):
    Image.fromarray(np.dstack([PHOTO, np.full((6, 10), 77, np.uint8)])).save("a.png")
    line = "--inputs a.png --outputs b.png --outputs b.jpg"
    assert "without the input's alpha" in run("float[1, 3, h, w] x", resizing(1, 1, 2, 2), line)[1]
    np.testing.assert_array_equal(pixels("b.png")[::2, ::2], pixels("a.png"))


def test_16_bit_grey_keeps_its_depth(run):
    deep = RANDOM.integers(0, 2**16, (6, 10), np.uint16)
    Image.fromarray(deep).save("a.png")
    run("float[n, 1, h, w] x", SAME, "--inputs a.png --outputs b.png")
    np.testing.assert_array_equal(pixels("b.png"), deep)
    run("float[3, h, w] x", SAME, "--inputs a.png --outputs y.npy")
    np.testing.assert_allclose(np.load("y.npy"), [deep / 65535] * 3, atol=1e-6)


def test_the_user_sets_the_scale(run):
    Image.fromarray(PHOTO).save("a.png")
    model, files = "float[h, w, 3] x", "--inputs a.png --outputs y.npy --outputs b.png"
    assert "0..255 scaled to -1..1" in run(model, SAME, f"{files} --input-range -1,1")[1]
    np.testing.assert_allclose(np.load("y.npy"), PHOTO / 127.5 - 1, atol=1e-6)
    np.testing.assert_array_equal(pixels("b.png"), PHOTO)
    run(model, SAME, f"{files} --output-range y=1,0")
    np.testing.assert_array_equal(pixels("b.png"), 255 - PHOTO)
    assert "--output-range" in run(model, SAME, f"{files} --mean 0.4,0.5,0.6 --std 0.25")[1]
    np.testing.assert_allclose(np.load("y.npy"), (PHOTO / 255 - [0.4, 0.5, 0.6]) * 4, atol=1e-6)


def test_a_fixed_size_is_met_only_when_asked(run):
    Image.fromarray(PHOTO).save("a.png")
    model, line = "float[1, 3, 4, 8] x", "--inputs a.png --outputs b.png"
    assert "is 10x6, and the model takes only 8x4: add --resize" in run(model, SAME, line)[1]
    assert run(model, SAME, f"{line} --resize")[0] == 0
    expected = Image.fromarray(PHOTO).resize((8, 4), Image.Resampling.LANCZOS)
    np.testing.assert_array_equal(pixels("b.png"), expected)


def test_the_layout_can_be_given(run):
    Image.fromarray(PHOTO).save("a.png")
    run("float[n, h, w, c] x", SAME, "--inputs a.png --outputs y.npy --layout channels-last")
    assert np.load("y.npy").shape == (1, 6, 10, 3)


def test_several_inputs_and_outputs_go_by_name(run):
    Image.fromarray(PHOTO).save("a.png")
    Image.fromarray(PHOTO[..., 0] > 99).save("m.png")
    body = "y = Mul(x, mask) z = ArgMax<axis=1, keepdims=0>(x)"
    line = "--inputs x=a.png --inputs mask=m.png --outputs y=y.png --outputs z=z.png"
    assert run("float[1, 3, h, w] x, float[1, 1, h, w] mask", body, line, "yz")[0] == 0
    np.testing.assert_array_equal(pixels("y.png"), PHOTO * (PHOTO[..., :1] > 99))
    np.testing.assert_array_equal(pixels("z.png"), PHOTO.argmax(-1))


@pytest.mark.parametrize(
    ("shape", "subtype"),
    [
        ("[1, 2, t]", "PCM_16"),
        ("[n, t, 2]", "PCM_24"),
        ("[n, 1, t]", "FLOAT"),
        ("[n, t]", "PCM_U8"),
        ("[2, 400]", "PCM_32"),
    ],
)
def test_stereo_comes_back_with_its_rate_and_sample_format(run, shape, subtype):
    soundfile.write("a.WAV", SOUND, 22050, subtype, format="WAVEX")
    assert run(f"float{shape} x", "y = Neg(x)", "--inputs a.WAV --outputs b.wav")[0] == 0
    assert (soundfile.info("b.wav").samplerate, soundfile.info("b.wav").subtype) == (22050, subtype)
    np.testing.assert_array_equal(soundfile.read("b.wav")[0], -SOUND)


@pytest.mark.parametrize("shape", ["[t]", "[1, t]", "[1, 1, t]"])
def test_a_mono_model_gets_a_mix_and_says_so(run, shape):
    soundfile.write("a.wav", SOUND, 8000)
    assert "mixed down" in run(f"float{shape} x", SAME, "--inputs a.wav --outputs b.wav")[1]
    np.testing.assert_array_equal(soundfile.read("b.wav")[0], SOUND.mean(1))


def test_a_loud_sound_is_clipped_and_does_not_wrap(run):
    soundfile.write("a.wav", SOUND, 8000)
    run("float[2, t] x", "y = Add(x, x)", "--inputs a.wav --outputs b.wav --sample-rate 16000")
    samples, rate = soundfile.read("b.wav")
    assert rate == 16000
    np.testing.assert_allclose(samples, (2 * SOUND).clip(-1, 1), atol=2**-15)


def test_a_wav_file_from_a_pipe_is_whole(run):
    soundfile.write("a.wav", SOUND, 8000)
    data = bytearray(Path("a.wav").read_bytes())
    data[4:8] = data[40:44] = b"\xff" * 4
    Path("a.wav").write_bytes(data)
    run("float[2, t] x", SAME, "--inputs a.wav --outputs y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), SOUND.T)


@pytest.mark.parametrize("shape", ["[n, 1, d, h, w]", "[1, 6, 8, 10, 1]", "[d, h, w]"])
@pytest.mark.parametrize(
    ("name", "kind"), [("a.nii", nibabel.Nifti1Image), ("A.NII.GZ", nibabel.Nifti2Image)]
)
def test_a_volume_keeps_its_affine_and_header(run, shape, name, kind):
    save_volume(name, kind=kind)
    assert run(f"float{shape} x", "y = Neg(x)", f"--inputs {name} --outputs b.nii.gz")[0] == 0
    result = nibabel.load("b.nii.gz")
    np.testing.assert_array_equal(result.get_fdata(), -VOXELS)
    np.testing.assert_array_equal(result.affine, AFFINE)
    header = result.header
    assert (type(result), header["descrip"], header["qform_code"]) == (kind, b"a scan", 1)
    assert header.get_xyzt_units() == ("mm", "sec")


def test_a_slope_is_applied_once(run):
    image = nibabel.Nifti1Image(VOXELS, AFFINE)
    image.header.set_slope_inter(0.5, -1024)
    nibabel.save(image, "a.nii")
    run("float[1, 1, d, h, w] x", SAME, "--inputs a.nii --outputs b.nii")
    np.testing.assert_array_equal(nibabel.load("b.nii").get_fdata(), VOXELS * 0.5 - 1024)


def test_a_volumes_range_is_its_least_and_greatest(run):
    save_volume("a.nii")
    line = "--inputs a.nii --outputs b.nii --input-range 0,1"
    run("float[d, h, w] x", SAME, line)
    expected = (VOXELS - VOXELS.min()) / np.ptp(VOXELS)
    np.testing.assert_allclose(nibabel.load("b.nii").get_fdata(), expected, atol=1e-6)
    run("float[d, h, w] x", SAME, f"{line} --output-range 0,1")
    np.testing.assert_allclose(nibabel.load("b.nii").get_fdata(), VOXELS, atol=1e-3)


@pytest.mark.parametrize("shape", ["[1, 12, d, h, w]", "[n, 1, d, h, w]", "[1, d, h, w, 12]"])
def test_a_fourth_axis_is_the_channels_or_the_batch(run, shape):
    series = RANDOM.normal(size=(6, 8, 10, 12)).astype(np.float32)
    save_volume("a.nii", series)
    assert run(f"float{shape} x", SAME, "--inputs a.nii --outputs b.nii")[0] == 0
    np.testing.assert_array_equal(nibabel.load("b.nii").get_fdata(), series)


@pytest.mark.parametrize(("shape", "axis"), [("[1, 4, d, h, w]", 1), ("[1, d, h, w, 4]", 4)])
def test_labels_are_written_as_bytes(run, shape, axis):
    scores = RANDOM.normal(size=(6, 8, 10, 4)).astype(np.float32)
    save_volume("a.nii", scores)
    run(
        f"float{shape} x",
        f"y = ArgMax<axis={axis}, keepdims=0>(x)",
        "--inputs a.nii --outputs b.nii",
    )
    assert nibabel.load("b.nii").get_data_dtype() == np.uint8
    np.testing.assert_array_equal(nibabel.load("b.nii").get_fdata(), scores.argmax(-1))


@pytest.mark.parametrize(
    "body",
    [
        "y = AveragePool<kernel_shape=[2, 2, 1], strides=[2, 2, 1]>(x)",
        "y = AveragePool<kernel_shape=[3, 3, 5]>(x)",
        resizing(1, 1, 2, 1.5, 1).replace("Resize", 'Resize<mode="linear">'),
    ],
    ids=["halved", "trimmed", "enlarged"],
)
def test_an_output_of_another_size_lies_where_the_input_did(run, body):
    """Each voxel holds its own position in the scanner, which a linear model keeps."""

    def positions(affine, shape):
        return nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))

    save_volume("a.nii", positions(AFFINE, VOXELS.shape).astype(np.float32))
    assert run("float[1, 3, d, h, w] x", body, "--inputs a.nii --outputs b.nii")[0] == 0
    result, inside = nibabel.load("b.nii"), np.s_[1:-1, 1:-1]
    assert result.shape[:3] != VOXELS.shape
    for affine in (result.get_sform(), result.get_qform()):
        expected = positions(affine, result.shape[:3])
        np.testing.assert_allclose(result.get_fdata()[inside], expected[inside], atol=1e-4)


def test_scores_for_a_series_have_five_axes(run):
    series = RANDOM.normal(size=(6, 8, 10, 3)).astype(np.float32)
    save_volume("a.nii", series)
    body = "n = Neg(x) y = Concat<axis=1>(x, n)"
    run("float[n, 1, d, h, w] x", body, "--inputs a.nii --outputs b.nii")
    np.testing.assert_array_equal(
        nibabel.load("b.nii").get_fdata(), np.stack([series, -series], -1)
    )


def test_the_grid_can_be_given(run):
    save_volume("a.nii")
    line = "--inputs a.nii --outputs b.nii --grid trimmed"
    run("float[1, 1, d, h, w] x", "y = AveragePool<kernel_shape=[5, 5, 7]>(x)", line)
    shift = nibabel.affines.from_matvec(np.eye(3), [2, 2, 3])
    np.testing.assert_allclose(nibabel.load("b.nii").affine, AFFINE @ shift)


def cut_short(data):
    return data[: len(data) * 3 // 4]


def with_a_flipped_byte(data):
    return data[:-30] + bytes([data[-30] ^ 0xFF]) + data[-29:]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *(
            (name, damage)
            for name in (
                "a.png",
                "a.jpg",
                "a.tif",
                "a.webp",
                "a.wav",
                "a.flac",
                "a.nii",
                "a.nii.gz",
            )
            for damage in (cut_short, lambda data: b"", lambda data: b"<html>" * 99)
        ),
        ("a.png", with_a_flipped_byte),
        ("a.nii.gz", with_a_flipped_byte),
    ],
)
def test_a_damaged_file_gets_one_message_and_the_older_output_stays(run, name, damage):
    if "nii" in name:
        save_volume(name)
    elif name.endswith(("wav", "flac")):
        soundfile.write(name, SOUND, 8000)
    else:
        Image.fromarray(PHOTO).save(name)
    Path(name).write_bytes(damage(Path(name).read_bytes()))
    Path(f"older{name}").write_bytes(b"older")
    status, text = run("float[c, h, w] x", SAME, f"--inputs {name} --outputs older{name}")
    assert (status, text.count("\n")) == (2, 1)
    assert f"{name} is damaged" in text
    assert Path(f"older{name}").read_bytes() == b"older"


@pytest.mark.parametrize(
    ("shape", "body", "line", "message"),
    [
        ("[n, 8, h, w]", SAME, "--inputs a.png", "a.png is a picture, and the input 'x' is"),
        ("[1, 2, d, h, w]", SAME, "--inputs a.nii", "has 1 channel of size 6x8x10"),
        ("[3, h, w]", SAME, "--inputs absent.png", "cannot read absent.png"),
        ("[3, h, w]", SAME, "--inputs image=a.png", "inputs, which are 'x'"),
        ("[3, h, w]", SAME, "--inputs a.png --outputs b.wav", "needs --sample-rate"),
        ("[4, h, w]", SAME, "--inputs a.png --outputs b.jpg", "JPEG has no alpha"),
        ("[1, 3, h, w]", "y = Flatten(x)", "--inputs a.png --outputs b.png", "not one picture"),
        ("[1, 2, 5, 5]", SAME, "--outputs b.png", "an output of 2 channels"),
        ("[3, 4, 4]", SAME, "--input-range -1,1", "and no input is one"),
        ("[1, t]", SAME, "--inputs a.png", "a.png is a picture"),
        ("[2, 3, 4, 4]", SAME, "--outputs b.png", "not one picture"),
        ("[3, h, w]", SAME, "--inputs a.png --input-range 1,1", "two different numbers"),
        ("[3, h, w]", SAME, "--inputs a.png --input-range z=0,1", "there is no input 'z'"),
        ("[3, h, w]", SAME, "--inputs a.png --mean 1,2", "2 numbers for 3 channels"),
    ],
)
def test_what_does_not_fit_gets_one_message(run, shape, body, line, message):
    Image.fromarray(PHOTO).save("a.png")
    save_volume("a.nii")
    status, text = run(f"float{shape} x", body, line)
    assert (status, text.count("\n"), message in text) == (2, 1, True), text
    assert not list(Path().glob("b.*"))


def test_a_missing_library_names_the_extra(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "mlx_kiln.cli.media.volumes", raising=False)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    status, text = run("float[2, 2, 2] x", SAME, "--outputs b.nii")
    assert (status, "needs the package nibabel" in text, "[media]" in text) == (2, True, True)
