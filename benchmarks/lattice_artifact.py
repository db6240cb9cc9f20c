"""Writes mlx-lattice artifacts, for the sparse benchmark and for the tests."""

import json
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

DIGEST = "1380f1e819fc0eb1af587202ecec3c14ec2c981d249333c5061f0263f82072ad"
LAYOUTS = {
    "conv3d": "conv3d_o_xyz_i",
    "linear": "linear_o_i",
    "embedding": "embedding_n_c",
    "channel": "channel_c",
    "bias": "bias_c",
}
ENUMS = {
    "approximate": "gelu_approx",
    "coord_order": "coord",
    "interpolation": "point_interpolation",
    "join": "join",
    "layout": "weight_layout",
    "mode": "pool_mode",
    "op": "binary_op",
    "packing": "packing",
    "reduction": "voxel_reduction",
}
COORDS, ACTIVE = "tensor<?x4xi32>", "tensor<1xi32>"


@dataclass(frozen=True)
class Value:
    name: str
    type: str


def _attribute(op, key, value):
    if enum := "activation" if (op, key) == ("activation", "kind") else ENUMS.get(key):
        return f"#lattice.{enum}<{value}>"
    if isinstance(value, tuple):
        element = "f64" if isinstance(value[0], float) else "i64"
        return f"array<{element}: {', '.join(map(str, value))}>"
    return f"{value:.9e} : f32" if isinstance(value, float) else json.dumps(value)


def _table(op, attrs):
    entries = (f"{key} = {_attribute(op, key, value)}" for key, value in attrs.items())
    return f"{{{', '.join(entries)}}}" if attrs else ""


def _listed(values, part):
    return ", ".join(getattr(value, part) for value in values)


class Artifact:
    """A model under construction, whose features are all "f32" or all "f16"."""

    def __init__(self, dtype="f32"):
        self.dtype, self.numpy = dtype, {"f32": np.float32, "f16": np.float16}[dtype]
        self.dense = f"tensor<?x?x{dtype}>"
        self.sparse = (
            "!lattice.sparse_tensor<rank = 3, coord = batch_x_y_z, feature = row_channel, "
            f"dtype = {dtype}>"
        )
        self.inputs, self.roles, self.lines, self.tensors = [], [], [], {}

    def input(self, name, type_, role="tensor"):
        self.inputs.append(Value(f"%{name}", type_))
        self.roles.append(role)
        return self.inputs[-1]

    def sparse_input(self, name, channels, stride=(1, 1, 1)):
        types = {
            "coords": COORDS,
            "features": f"tensor<?x{channels}x{self.dtype}>",
            "active": ACTIVE,
        }
        parts = [self.input(f"{name}_{part}", t, f"sparse_{part}") for part, t in types.items()]
        return self.op("sparse.make", *parts, stride=stride, coord_order="batch_x_y_z")

    def weight(self, family, array, packing="dense"):
        """A packed `array` is a dict of its "weight", "scales" and "biases"."""
        key = f"w{len(self.lines)}"
        if packing == "dense":
            self.tensors[key] = np.asarray(array, self.numpy)
        else:
            self.tensors |= {f"{key}.{part}": values for part, values in array.items()}
        attrs = _table(
            "weight", {"storage_key": key, "layout": LAYOUTS[family], "packing": packing}
        )
        weight = Value(f"%{key}", f"!lattice.weight<{family}, {self.dtype}>")
        self.lines.append(f"{weight.name} = lattice.weight @{key} {attrs} : {weight.type}")
        return weight

    def op(self, name, *operands, result=None, **attrs):
        if "conv" in name:
            attrs["accumulation"] = "canonical_f32"
        value = Value(f"%{name.replace('.', '_')}{len(self.lines)}", result or self.sparse)
        self.lines.append(
            f"{value.name} = lattice.{name} {_listed(operands, 'name')} {_table(name, attrs)} "
            f": ({_listed(operands, 'type')}) -> {value.type}"
        )
        return value

    def decompose(self, x):
        types = {"coords": COORDS, "features": self.dense, "active": ACTIVE}
        parts = [Value(f"%{part}{len(self.lines)}", type_) for part, type_ in types.items()]
        self.lines.append(
            f"{_listed(parts, 'name')} = lattice.sparse.decompose {x.name} "
            f": {x.type} -> ({_listed(parts, 'type')})"
        )
        return parts

    def on_features(self, name, x, *weights, **attrs):
        """A dense op on a sparse tensor's features."""
        features = self.op(name, self.decompose(x)[1], *weights, result=self.dense, **attrs)
        return self.op("sparse.with_features", x, features)

    def relu(self, x):
        unused = {"approximate": "none", "alpha": 0.01, "beta": 1.0, "threshold": 20.0}
        return self.on_features("activation", x, kind="relu", **unused)

    def batch_norm(self, x, scale, bias, mean, variance, eps=1e-5):
        families = ("channel", "bias", "channel", "channel")
        vectors = list(map(self.weight, families, (scale, bias, mean, variance)))
        return self.on_features("batch_norm", x, *vectors, eps=eps)

    def save(self, folder, **outputs):
        results = list(outputs.values())
        header = {
            "ir_version": 2,
            "schema_digest": DIGEST,
            "input_names": [value.name[1:] for value in self.inputs],
            "input_roles": self.roles,
            "output_names": list(outputs),
            "output_roles": [
                "sparse_tensor" if x.type == self.sparse else "tensor" for x in results
            ],
            "weight_file": "weights.safetensors",
        }
        arguments = ", ".join(f"{value.name}: {value.type}" for value in self.inputs)
        lines = [
            "module attributes {",
            ",\n".join(f"  lattice.{key} = {json.dumps(value)}" for key, value in header.items()),
            "} {",
            f"  func.func @forward({arguments}) -> ({_listed(results, 'type')}) {{",
            *(f"    {line}" for line in self.lines),
            f"    return {_listed(results, 'name')} : {_listed(results, 'type')}",
            "  }",
            "}",
        ]
        (folder / "graph.mlir").write_text("\n".join(lines) + "\n")
        tensors = {key: mx.array(np.ascontiguousarray(x)) for key, x in self.tensors.items()}
        mx.save_safetensors(str(folder / "weights.safetensors"), tensors)
        return folder
