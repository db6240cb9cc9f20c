import mlx.core as mx
import pytest

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.ir.tracing import reading_values, submit


@pytest.mark.parametrize("read", [mx.eval, mx.async_eval, mx.array.tolist])
@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_reading_a_traced_array_is_refused(transform, read):
    with pytest.raises(UnsupportedError, match="not here"), reading_values("not here"):
        transform(lambda x: read(x + 1) or x)(mx.ones((2, 2)))


def test_float64_is_evaluated_beside_arrays_on_a_gpu():
    def as_on_a_gpu(arrays):
        if len(arrays) > 1:
            raise ValueError("float64 is not supported on the GPU")
        done.extend(arrays)

    arrays, done = [mx.ones(2) + 1, mx.ones(2, mx.float64, stream=mx.cpu)], []
    assert submit([arrays[0], [arrays[1]]], as_on_a_gpu)
    assert list(map(id, done)) == list(map(id, arrays))
    assert submit(arrays, mx.eval) and [x.tolist() for x in arrays] == [[2, 2], [1, 1]]


def test_other_errors_keep_their_cause():
    with pytest.raises(ValueError, match="'transformation'"), reading_values("not here"):
        float("transformation")
