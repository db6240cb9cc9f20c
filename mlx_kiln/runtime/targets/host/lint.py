"""Metal's and MLX's rules that clang does not enforce."""

from mlx_kiln.errors import KernelError


def lint(source: str) -> None:
    if not source.isascii():
        raise KernelError("its text is not ASCII")
