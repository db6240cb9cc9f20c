"""The exceptions that users catch."""


class KilnError(Exception):
    """The base of every error that mlx-kiln raises on purpose."""


class ModelError(KilnError):
    """The model file is missing, damaged or inconsistent."""


class UnsupportedError(KilnError):
    """The model or request is valid, but mlx-kiln cannot run it."""


class InputError(KilnError):
    """An input, a shape or an option is not what the model expects."""


class KernelError(KilnError):
    """A generated kernel failed to compile, or broke one of Metal's rules."""


class FallbackWarning(RuntimeWarning):
    """Stock MLX runs in place of a kernel that failed its check, or of a function with no trace."""
