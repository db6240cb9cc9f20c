"""The values of a module's weights as constants, with a test of whether they still hold.

A snapshot is a copy-on-write clone, so it takes no memory. Any write to the weight, even through
`.data`, moves the weight to new memory, and its address shows that. Memory that PyTorch does not
own alone, such as a NumPy array's, is copied, and compared on each call. So is a weight on MPS.
A raw pointer that was taken earlier leaves no trace, so a few elements are compared too.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

import torch

from mlx_kiln.frontends.pytorch.loans import is_lent
from mlx_kiln.frontends.pytorch.mapped_files import take_from_file
from mlx_kiln.frontends.pytorch.tensors import address_of, to_numpy, type_of
from mlx_kiln.ir import Array, Constant
from mlx_kiln.ir.constant import VECTOR

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WORD, _SAMPLES = ctypes.c_uint32, 8
_COPYING_ON_WRITE = ("cpu", "cuda")
"""MPS accepts such a clone too, but its kernels write to the shared memory without moving it."""
_snapshots: dict[int, Snapshot] = {}
"""By the identity of each weight that is alive."""
_lock = threading.RLock()


class Snapshot:
    """One weight's values at one time."""

    def __init__(self, tensor: torch.Tensor) -> None:
        take_from_file(tensor)
        self._values: list[torch.Tensor] = []
        self._keep(_clone(tensor) if _is_alone(tensor) else tensor.detach().clone())
        self._constants: dict[str, Constant] = {}
        self.on_retiring: dict[Hashable, Callable[[Snapshot], None]] = {}
        """Each is called once the weight has changed or is gone."""
        identity = id(tensor)
        self._watcher = weakref.ref(tensor, lambda _: _forget(identity))

    def constant(self, name: str) -> Constant:
        if name not in self._constants:
            values = self._values

            def read() -> Array:
                return to_numpy(values[0])

            type_ = type_of(values[0])
            is_small = type_.size <= VECTOR
            self._constants[name] = (
                Constant.of(read(), name) if is_small else Constant.read_by(read, type_, name)
            )
        return self._constants[name]

    def holds_for(self, tensor: torch.Tensor) -> bool:
        if _place(tensor) == self._place:
            return self._sample.tobytes() == self._sampled
        if not _are_identical(tensor, self._values[0]):
            return False
        if _is_alone(tensor):  # it was only moved, as when an op asks for a pointer to write by
            self._keep(_clone(tensor))
        return True

    def _keep(self, values: torch.Tensor) -> None:
        self._values[:] = [values]
        self._place, self._sample = _place(values), _sample(values)
        self._sampled = self._sample.tobytes()


def snapshot_of(tensor: torch.Tensor) -> Snapshot:
    """The same object for as long as the tensor's values stay."""
    with _lock:
        known = _snapshots.get(id(tensor))
        if known is None or not known.holds_for(tensor):
            forget(tensor)
            known = _snapshots[id(tensor)] = Snapshot(tensor)
        return known


def snapshots_of(tensors: Sequence[torch.Tensor]) -> list[Snapshot]:
    """Each one's snapshot. Those that a device has to compare take one wait for it between them."""
    with _lock:
        remote = {id(x): x for x in tensors if x.device.type not in _COPYING_ON_WRITE}
        known = {key: _snapshots[key] for key in remote if key in _snapshots}
        if not _are_all_identical([(remote[key], x._values[0]) for key, x in known.items()]):
            known = {}
        return [known.get(id(x)) or snapshot_of(x) for x in tensors]


def as_they_are(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors' present values, which no later write changes.

    Only weights share their memory with these, since PyTorch cannot then resize a tensor.
    """
    weights = {
        id(x): x for x in tensors if isinstance(x, torch.nn.Parameter) or id(x) in _snapshots
    }
    values = {key: _clone(x) for key, x in weights.items() if _is_alone(x, may_search=False)}
    others = {key: x for key, x in weights.items() if key not in values}
    values |= zip(others, (x._values[0] for x in snapshots_of([*others.values()])), strict=True)
    with torch.enable_grad():  # a write in place would also change a tensor's history
        return [values[id(x)] if id(x) in values else x.clone() for x in tensors]


def are_unchanged(tensors: Sequence[torch.Tensor], before: Sequence[torch.Tensor]) -> bool:
    """Whether the tensors still have the values that `as_they_are` gave."""
    moved = [(x, y) for x, y in zip(tensors, before, strict=True) if _place(x) != _place(y)]
    devices = {x.device for x, _ in moved}
    return all(_are_all_identical([x for x in moved if x[0].device == each]) for each in devices)


def forget(tensor: torch.Tensor) -> None:
    """Free all that was made from a weight's values."""
    _forget(id(tensor))


def _forget(identity: int) -> None:
    known = _snapshots.pop(identity, None)
    while known and known.on_retiring:
        known.on_retiring.popitem()[1](known)


def _place(tensor: torch.Tensor) -> Hashable:
    return address_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _is_alone(tensor: torch.Tensor, *, may_search: bool = True) -> bool:
    """PyTorch fixes the size of memory that it has borrowed, or has lent to NumPy."""
    storage = tensor.untyped_storage()
    is_own = storage.resizable() and not (tensor.is_cpu and storage.is_shared())
    can_share = is_own and tensor.device.type in _COPYING_ON_WRITE
    return can_share and not is_lent(tensor, may_search=may_search)


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    with suppress(RuntimeError):  # not every allocator can copy on write
        return torch._lazy_clone(tensor.detach())
    return tensor.detach().clone()


def _sample(tensor: torch.Tensor) -> memoryview:
    """Return a live view of a few of its words. On a GPU, reading any would mean a wait."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    words = min(tensor.nbytes, tensor.untyped_storage().nbytes() - start) // ctypes.sizeof(_WORD)
    if not tensor.is_cpu or words <= 0:
        return memoryview(b"")
    return memoryview((_WORD * words).from_address(address_of(tensor) + start))[
        :: words // _SAMPLES | 1
    ]


def _are_identical(one: torch.Tensor, other: torch.Tensor) -> bool:
    return _are_alike(one, other) and torch.equal(_bits(one), _bits(other))


def _are_all_identical(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    if not all(_are_alike(*pair) and pair[0].device == pairs[0][0].device for pair in pairs):
        return False
    differences = [(_bits(one) != _bits(other)).any() for one, other in pairs]
    return not (differences and torch.stack(differences).any())


def _are_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.dtype, one.device, one.shape) == (other.dtype, other.device, other.shape)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, so that a NaN equals itself."""
    return tensor.detach().resolve_neg().view(_WORDS[tensor.element_size()])
