import mlx.core as mx
import pytest

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.ir.tracing import reading_values


@pytest.mark.parametrize("read", [mx.eval, mx.async_eval, mx.array.tolist])
@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_reading_a_traced_array_is_refused(transform, read):
    with pytest.raises(UnsupportedError, match="not here"), reading_values("not here"):
        transform(lambda x: read(x + 1) or x)(mx.ones((2, 2)))


def test_other_errors_keep_their_cause():
    with pytest.raises(ValueError, match="'transformation'"), reading_values("not here"):
        float("transformation")
