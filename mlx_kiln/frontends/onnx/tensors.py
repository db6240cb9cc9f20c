"""ONNX's element types and tensors, as the IR's types and constants."""

from __future__ import annotations

from pathlib import Path, PurePath

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mlx_kiln.errors import ModelError, UnsupportedError
from mlx_kiln.frontends.nibbles import Nibbles
from mlx_kiln.frontends.weight_file import OpenWeights
from mlx_kiln.ir import Array, Constant, DType, TensorType
from mlx_kiln.ir.dialect import MAX_FOLDED
from mlx_kiln.ir.types import DYNAMIC, ceil_div

ONNX_CODES = {dtype: helper.np_dtype_to_tensor_dtype(dtype.numpy) for dtype in DType}
_DTYPES: dict[int, DType] = {code: dtype for dtype, code in ONNX_CODES.items()}
NIBBLES: dict[int, DType] = {TensorProto.INT4: DType.i8, TensorProto.UINT4: DType.u8}
"""Four-bit weights, and the types that the IR sees them as."""


def dtype_of(code: int) -> DType:
    if code in _DTYPES:
        return _DTYPES[code]
    known = code in TensorProto.DataType.values()
    raise UnsupportedError(f"element type {TensorProto.DataType.Name(code) if known else code}")


def type_of(value: onnx.ValueInfoProto) -> TensorType:
    """The declared type. Names of sizes are ignored, as exporters reuse them for unequal sizes."""
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        if kind is None:
            raise ModelError(f"{value.name!r} has no type")
        raise UnsupportedError(f"{kind.removesuffix('_type').replace('_', ' ')} values")
    tensor = value.type.tensor_type
    shape = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else DYNAMIC
        for size in tensor.shape.dim
    )
    return TensorType(dtype_of(tensor.elem_type), shape, tensor.HasField("shape"))


class TensorReader:
    """Makes constants of tensors. External weights are read only when they are needed."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._files: dict[Path, OpenWeights] = {}

    def read(self, tensor: TensorProto, name: str, content: Array | None = None) -> Constant:
        """Return a tensor's constant. `content` is its `raw_data`, if that was read apart."""
        try:
            return self._read(tensor, name, content)
        except (ValueError, TypeError, OverflowError) as error:
            raise ModelError(f"tensor {name!r} is damaged: {error}") from error

    def read_sparse(self, tensor: onnx.SparseTensorProto, name: str) -> Constant:
        values, indices = (self.read(x, name).numpy() for x in (tensor.values, tensor.indices))
        shape = tuple(tensor.dims)
        if TensorType(DType.of(values), shape).size > MAX_FOLDED:
            raise ModelError(f"sparse tensor {name!r} has over {MAX_FOLDED:,} elements")
        try:
            dense = np.zeros(shape, values.dtype)
            np.put(
                dense,
                indices if indices.ndim < 2 else np.ravel_multi_index(tuple(indices.T), shape),
                values,
            )
        except (ValueError, TypeError, IndexError) as error:
            raise ModelError(f"sparse tensor {name!r} is damaged: {error}") from error
        return Constant.of(dense, name)

    def _read(self, tensor: TensorProto, name: str, content: Array | None) -> Constant:
        packed = tensor.data_type in NIBBLES
        dtype = NIBBLES[tensor.data_type] if packed else dtype_of(tensor.data_type)
        type_ = TensorType(dtype, tuple(tensor.dims))
        if any(size < 0 for size in type_.shape):
            raise ValueError(f"its shape is {list(type_.shape)}")
        if tensor.data_location != TensorProto.EXTERNAL:
            if content is not None and not packed:
                return Constant.of(content.view(dtype.numpy).reshape(type_.shape), name)
            if content is not None:
                tensor.raw_data = content.tobytes()
            array = numpy_helper.to_array(tensor).astype(dtype.numpy, copy=False)
            return Nibbles.holding(array, name) if packed else Constant.of(array, name)
        length = ceil_div(type_.size, 2) if packed else type_.nbytes
        if length == 0:
            return Constant.of(np.empty(type_.shape, dtype.numpy), name)
        file, offset = self._locate(tensor, name, length)
        if not packed:
            return file.constant(offset, type_, name)
        return Nibbles(file.constant(offset, TensorType(DType.u8, (length,)), name), type_)

    def _locate(self, tensor: TensorProto, name: str, length: int) -> tuple[OpenWeights, int]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        where = f"the weights of {name!r} are in {location!r}"
        if self._folder is None:
            raise ModelError(f"{where}: load the model by its path, so that they can be found")
        # The text of the path is checked, not its target: a model cache is a folder of symlinks.
        if PurePath(location).is_absolute() or ".." in PurePath(location).parts:
            raise ModelError(f"{where}, which is outside the model's folder")
        path = self._folder / location
        if offset < 0 or int(entries.get("length", length)) < length:
            raise ValueError("the offset or length of its weights does not fit its shape")
        try:
            if not path.is_file():
                raise ModelError(f"{where}, which is missing from {self._folder}")
            if (size := path.stat().st_size) < offset + length:
                raise ModelError(
                    f"{where}, which is too short: {size:,} bytes, not {offset + length:,} or more"
                    " (a partial download, or a Git LFS pointer?)"
                )
            if path not in self._files:
                self._files[path] = OpenWeights(path)
        except OSError as error:
            raise ModelError(f"{where}, which cannot be read: {error.strerror}") from error
        return self._files[path], offset
