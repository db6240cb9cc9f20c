"""The exceptions that users catch."""

import math


class KilnError(Exception):
    """The base of every error that mlx-kiln raises on purpose."""


class ModelError(KilnError):
    """The model file is missing, damaged or inconsistent."""


class UnsupportedError(KilnError):
    """The model or request is valid, but mlx-kiln cannot run it."""


class InputError(KilnError):
    """An input, a shape or an option is not what the model expects."""


class MemoryLimitError(InputError):
    """No plan fits in `memory_limit`. The leanest takes `least_bytes`."""

    def __init__(self, limit: object, least_bytes: int) -> None:
        super().__init__(limit, least_bytes)
        self.limit, self.least_bytes = limit, least_bytes

    def __str__(self) -> str:
        return (
            f"memory_limit={self.limit!r} is too small at these shapes. The smallest that works is "
            f"{self.least_bytes} bytes ({math.ceil(self.least_bytes / 2**20)}MiB)"
        )


class KernelError(KilnError):
    """A generated kernel failed to compile, or broke one of Metal's rules."""


class FallbackWarning(RuntimeWarning):
    """Stock MLX runs in place of a kernel that failed its check, or of a function with no trace."""
