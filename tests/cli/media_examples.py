"""The models and files that the manual's examples of pictures, sounds and volumes mention."""

import nibabel
import numpy as np
import onnx
import soundfile
from PIL import Image

from tests.frontends.onnx.support import parse

MODELS = {
    "upscaler": """g (float[n, 3, h, w] x) => (float[n, 3, p, q] y) {
        s = Constant<value_floats=[1.0, 1.0, 2.0, 2.0]>() y = Resize(x, "", s) }""",
    "denoiser": "g (float[n, 1, t] x) => (float[n, 1, t] y) { y = Shrink<lambd=0.01>(x) }",
    "organs": "g (float[1, 1, d, h, w] x) => (bool[1, 1, d, h, w] y) { y = Cast<to=9>(x) }",
}


def save_media_examples(folder):
    for name, text in MODELS.items():
        onnx.save(parse(text), folder / f"{name}.onnx")
    Image.new("RGB", (8, 6), "teal").save(folder / "photo.jpg")
    soundfile.write(folder / "speech.wav", np.zeros(100), 16000)
    scan = nibabel.Nifti1Image(np.ones((4, 4, 4), np.int16), np.eye(4))
    nibabel.save(scan, folder / "scan.nii.gz")
