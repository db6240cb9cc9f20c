"""NIfTI files, through nibabel. The axes keep the order in which the first file stores them."""

from __future__ import annotations

import gzip
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations
from nibabel.affines import voxel_sizes
from nibabel.filebasedimages import ImageFileError
from nibabel.imageglobals import logger
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from mlx_kiln.cli.media.medium import Content, Medium, damaged, has_suffix
from mlx_kiln.cli.media.options import Grid, Range
from mlx_kiln.errors import InputError
from mlx_kiln.files import replacing
from mlx_kiln.ir import Array, DType, Shape, TensorType

_DAMAGE = (
    ImageFileError,
    HeaderDataError,
    WrapStructError,
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    zlib.error,
)
_OF_THE_VALUES = ("cal_min", "cal_max")
_OF_THE_SHAPE = ("intent_code", "slice_code", "slice_start", "slice_end")
"""Fields of a header that no longer hold once these have changed."""
_DRIFT = 0.1
"""The share of a voxel by which two grids may differ, since programs round affines."""

logger.disabled = True  # it prints each fault of a header before it raises


class Volumes(Medium[nibabel.Nifti1Header]):
    name, rank, channels = "volume", 3, range(1, 2**15)
    holds_batches = True

    def usual_range(self, dtype: DType, channels: int) -> None:
        """Voxels are measurements, such as Hounsfield units, and have no full scale."""

    def read(
        self, path: Path, wanted: TensorType, like: Content[nibabel.Nifti1Header] | None
    ) -> Content[nibabel.Nifti1Header]:
        data = path.read_bytes()
        try:
            # All at once, since nibabel stops short of gzip's checksum.
            data = gzip.decompress(data) if has_suffix(path, ".gz") else data
            is_second = nibabel.Nifti2Header.may_contain_header(data)
            image: Any = (nibabel.Nifti2Image if is_second else nibabel.Nifti1Image).from_bytes(
                data
            )
            if image.get_data_dtype().kind not in "iuf":
                kind = image.header.get_value_label("datatype")
                raise InputError(f"{path} holds {kind} voxels, and only real numbers can be read")
            image.get_qform(coded=True)  # nibabel finds a bad rotation only when asked
            voxels = np.asarray(image.dataobj)  # integers stay so, unless they have a slope
            voxels = voxels.reshape(*_sizes(voxels.shape), -1)
        except _DAMAGE as error:
            raise damaged(path, "NIfTI", error) from error
        turned = _on_grid_of(like.header, path, voxels, image.affine) if like else voxels
        notes = ("turned to match the first volume",) * (turned is not voxels)
        values = np.moveaxis(turned, -1, 0)
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
        return Content(values, Range(low, high if high > low else low + 1), image.header, notes)

    def write(
        self,
        path: Path,
        values: Array,
        scale: Range | None,
        like: Content[nibabel.Nifti1Header] | None,
    ) -> list[str]:
        if scale and like:
            values = scale.mapped(
                values.astype(np.promote_types(values.dtype, np.float32)), like.scale
            )
        voxels = _storable(
            values[0] if len(values) == 1 else np.moveaxis(values, (-3, -2, -1), (0, 1, 2))
        )
        image, note = _like(voxels, like.header, self.options.grid) if like else _unplaced(voxels)
        data = image.to_bytes()
        with replacing(path) as file:
            file.write(gzip.compress(data, 1, mtime=0) if has_suffix(path, ".gz") else data)
        return [f"{'x'.join(map(str, voxels.shape))} of {voxels.dtype}", note]


def _sizes(shape: Shape) -> Shape:
    return (*shape, 1, 1)[:3]


def _on_grid_of(first: nibabel.Nifti1Header, path: Path, voxels: Array, affine: Array) -> Array:
    """The voxels in the first volume's order of axes. They must then lie where its voxels do."""
    wanted, shape = first.get_best_affine(), _sizes(first.get_data_shape())
    with suppress(ValueError):  # an affine that is singular has no orientation
        turn = orientations.ornt_transform(*map(orientations.io_orientation, (affine, wanted)))
        if not np.array_equal(turn, [[0, 1], [1, 1], [2, 1]]):
            affine = affine @ orientations.inv_ornt_aff(turn, voxels.shape[:3])
            voxels = orientations.apply_orientation(voxels, turn)
    drift = np.abs(affine - wanted) @ [*shape, 1]
    if voxels.shape[:3] == shape and drift.max() <= _DRIFT * voxel_sizes(wanted).min():
        return voxels
    sizes = " and ".join("x".join(map(str, x)) for x in (voxels.shape[:3], shape))
    raise InputError(
        f"{path} lies on another grid than the first volume: they have {sizes} voxels, and their "
        f"affines put a corner up to {drift.max():.3g} apart. Resample it, or give it as .npy"
    )


def _storable(voxels: Array) -> Array:
    """In a type that every viewer reads, and that loses nothing."""
    if voxels.dtype.kind == "f":
        return voxels.astype(np.promote_types(voxels.dtype, np.float32))
    narrow = (voxels.astype(dtype) for dtype in (np.uint8, np.int16, np.int32))
    return next((each for each in narrow if np.array_equal(each, voxels)), voxels)


def _unplaced(voxels: Array) -> tuple[nibabel.Nifti1Image, str]:
    return nibabel.Nifti1Image(voxels, np.eye(4), dtype=voxels.dtype), "with an identity affine"


def _like(voxels: Array, old: Any, grid: Grid | None) -> tuple[nibabel.Nifti1Image, str]:
    """An image with the old header, which lies where the old one did."""
    header, old_shape = old.copy(), old.get_data_shape()
    before, after = _sizes(old_shape), voxels.shape[:3]
    if before == after and voxels.size == np.prod(old_shape):
        voxels = voxels.reshape(old_shape)
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(voxels.shape)
    for field in (*_OF_THE_VALUES, *(_OF_THE_SHAPE if voxels.shape != old_shape else ())):
        header[field] = 0
    note = "with the input's affine"
    if before != after:
        grid = grid or _likely_grid(np.array(before), np.array(after))
        to_old = _regridding(np.array(before), np.array(after), grid)
        header.set_sform(old.get_sform() @ to_old, int(old["sform_code"]))
        if old["qform_code"]:
            header.set_qform(old.get_qform() @ to_old, int(old["qform_code"]))
        header["pixdim"][1:4] = old["pixdim"][1:4] * to_old.diagonal()[:3]
        note = f"placed over the input by --grid {grid.value}"
    kind: Any = (
        nibabel.Nifti2Image if isinstance(old, nibabel.Nifti2Header) else nibabel.Nifti1Image
    )
    return kind(voxels, None, header), note


def _likely_grid(before: Array, after: Array) -> Grid:
    """Convolutions without padding take an even margin off, and seldom half of the volume."""
    margins = before - after
    is_trimmed = all(margins >= 0) and not any(margins % 2) and all(2 * after > before + 1)
    return Grid.TRIMMED if is_trimmed else Grid.RESAMPLED


def _regridding(before: Array, after: Array, grid: Grid) -> Array:
    """The affine from new voxel indices to old ones. Both grids have the same centre."""
    steps = np.ones(3) if grid is Grid.TRIMMED else before / after
    matrix = np.diag([*steps, 1.0])
    matrix[:3, 3] = (before - 1 - steps * (after - 1)) / 2
    return matrix
