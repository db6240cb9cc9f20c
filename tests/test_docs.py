"""Runs the examples in the manual, and checks that it names what the code has."""

import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn
import numpy as np
import onnx
import pytest
import torch
from diffusers import AutoencoderKL
from safetensors.torch import save_file

import mlx_kiln as kiln
from benchmarks.lattice_artifact import Artifact
from mlx_kiln import cli
from mlx_kiln.cli import doctor
from mlx_kiln.codegen.devices import THRESHOLD_NAMES
from mlx_kiln.compiler.checks.examples import examples
from mlx_kiln.compiler.options import PASS_NAMES
from tests.cli.media_examples import save_media_examples
from tests.weights.networks import adapter

ROOT = Path(__file__).parents[1]
PAGES = {"README.md": ROOT / "README.md"} | {
    str(path.relative_to(ROOT / "docs")): path for path in sorted((ROOT / "docs").rglob("*.md"))
}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
BLOCKS = {name: re.findall(r"```(python|sh)\n(.*?)```", text, re.S) for name, text in TEXTS.items()}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def torch_vae():
    torch.manual_seed(0)
    return AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, mid_block_add_attention=False)


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    """A folder with the files that the examples mention, and the names that they take as given."""
    folder, latent = tmp_path_factory.mktemp("docs"), np.ones((1, 4, 4, 4), np.float32)
    vae = torch_vae()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(BLOCKS["onnx.md"][0][1], {"vae": vae})
    half = torch.nn.Conv2d(4, 4, 3).half()
    example = (torch.tensor(latent).half(),)
    torch.onnx.export(
        half, example, folder / "unet_fp16.onnx", input_names=["latent"], dynamo=False
    )
    np.savez(folder / "in.npz", latent=latent)
    save_media_examples(folder)
    save_file({"conv_in.bias": torch.ones(8)}, folder / "fine_tuned.safetensors")
    save_file(adapter({"conv_in": (8, 4, 3, 3)})[0], folder / "style.safetensors")

    segmenter = Artifact()
    (folder / "segmenter").mkdir()
    segmenter.save(folder / "segmenter", y=segmenter.relu(segmenter.sparse_input("x", 8)))
    scene = {"coords": np.eye(3, 4, 1, int), "features": np.ones((3, 8)), "active": [3]}
    np.savez(folder / "scene.npz", **{f"x_{part}": array for part, array in scene.items()})
    return folder, {
        "kiln": kiln,
        "mx": mx,
        **dict.fromkeys(("latent", "x", "image"), mx.array(latent)),
        "picture": mx.zeros((1, 3, 224, 224)),
        "model_proto": onnx.load(folder / "decoder.onnx"),
    }


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
def test_examples_run(page, setting, monkeypatch, own_registry):
    folder, given = setting
    monkeypatch.chdir(folder)
    monkeypatch.setattr(doctor, "examples", lambda: list(examples())[:1])  # for speed
    names = ({} if page == "guide.md" else given) | {
        "vae": torch_vae()
        if page in ("onnx.md", "pytorch.md")
        else SimpleNamespace(decode=mlx.nn.Conv2d(4, 3, 1))
    }
    for language, code in BLOCKS[page]:
        if language == "python":
            exec(compile(code, page, "exec"), names)
        for command in re.findall(r"^kiln .*", code if language == "sh" else "", re.M):
            monkeypatch.setattr(sys, "argv", shlex.split(command, comments=True))
            with pytest.raises(SystemExit, match=r"^0$"):
                cli.main()
    if page == "guide.md":
        inferred = names["sliding_window_inference"](names["volume"], (8, 8, 8), 1, names["unet"])
        assert torch.equal(names["labels"], inferred.argmax(1))
        assert mx.allclose(names["image"], names["decoder"](names["latent"]), atol=1e-4)
        assert names["decode_clip"].plan().peak_bytes <= 2 * 2**20


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", x).strip().lower().replace(" ", "-") for x in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_exist(page):
    for link, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", TEXTS[page]):
        target = PAGES[page].parent / link if link else PAGES[page]
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), f"{link}#{anchor}"
    for path in re.findall(r"`([\w/]+/\w*(?:\.py)?)`", TEXTS[page]):
        if path.split("/")[0] in {
            entry.name for base in (ROOT, ROOT / "mlx_kiln") for entry in base.iterdir()
        }:
            assert (ROOT / path).exists() or (ROOT / "mlx_kiln" / path).exists(), path


def test_every_pass_threshold_and_page_is_listed():
    names = (*PASS_NAMES, *THRESHOLD_NAMES)
    assert [x for x in names if f"`{x}`" not in TEXTS["internals/passes.md"]] == []
    for page in PAGES.keys() - {"README.md", "internals/architecture.md"}:
        index = "internals/architecture.md" if "/" in page else "README.md"
        assert f"{Path(page).name})" in TEXTS[index], page


def test_the_pages_for_users_stay_short():
    pages = [text for name, text in TEXTS.items() if "/" not in name and name != "operators.md"]
    assert sum(len(text.split()) for text in pages) < 12_000
