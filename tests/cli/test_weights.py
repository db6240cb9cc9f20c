"""--weights and --lora, and a file that holds traces."""

from pathlib import Path

import numpy as np
import onnx
from safetensors.torch import save_file

import mlx_kiln
from tests.frontends.mlx import modules
from tests.support import assert_close
from tests.weights.networks import Mixed, adapter, exported, merged, seeded
from tests.weights.test_adapters import X


def test_weights_and_adapters(kiln):
    onnx.save(exported(seeded(Mixed()), X), "model.onnx")
    tuned, (tensors, changes) = seeded(Mixed(), seed=1), adapter({"mlp.0": (12, 8)})
    save_file(tuned.state_dict(), "tuned.safetensors")
    save_file(tensors | adapter({"nowhere": (2, 2)})[0], "a=b.safetensors")
    np.save("x.npy", X)
    loras = ["--lora", "a=b.safetensors=0.5", "--lora", "a=b.safetensors"]
    status, _, errors = kiln(
        "compile", "model.onnx", "-o", "m.kiln", "--weights", "tuned.safetensors", *loras
    )
    assert status == 0 and errors.startswith("warning: no layer of the model matches")
    assert kiln("run", "m.kiln", "--inputs", "x.npy", "--outputs", "y.npy")[0] == 0
    assert_close(np.load("y.npy"), merged(tuned, (1.5, changes))(X.double()), 1e-5)
    status, _, errors = kiln("run", "m.kiln", "--weights", "a=b.safetensors")
    assert status == 2 and "no weight 'lora_unet_" in errors


def test_every_command_takes_a_traced_model(kiln):
    vae, latent = modules.seeded(modules.Decoder()), modules.normal(1, 4, 4, 8)
    compiled = mlx_kiln.compile(vae.decode)
    for shape in (latent.shape, (1, 6, 2, 8)):
        compiled.plan(shape)
    compiled.save("traced.kiln")
    np.save("x.npy", latent)
    assert kiln("run", "traced.kiln", "--inputs", "x.npy", "--outputs", "y.npy", "--check")[0] == 0
    assert_close(np.load("y.npy"), vae.decode(latent), 1e-5)
    assert kiln("inspect", "traced.kiln", "--shape", "1,4,4,8", "--html", "page.html")[0] == 0
    assert "blocks.1.conv/Convolution" in Path("page.html").read_text()
    assert kiln("bench", "traced.kiln", "--inputs", "x.npy")[0] == 0
    assert kiln("compile", "traced.kiln", "-o", "half.kiln", "--precision", "float16")[0] == 0
    status, _, errors = kiln("run", "half.kiln", "--shape", "1,5,5,8")
    assert status == 2 and "latent=f32[1,6,2,8]" in errors
