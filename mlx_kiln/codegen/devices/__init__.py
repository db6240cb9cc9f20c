"""Everything that differs between targets. The rest of the compiler asks a `Device`."""

from mlx_kiln.codegen.devices.apple import Apple
from mlx_kiln.codegen.devices.base import Device
from mlx_kiln.codegen.devices.nvidia import Nvidia
from mlx_kiln.codegen.devices.simulator import Simulator

__all__ = ["DEVICES", "THRESHOLD_NAMES", "Device"]

DEVICES: dict[str, type[Device]] = {kind.name: kind for kind in (Apple, Nvidia, Simulator)}
THRESHOLD_NAMES = sorted({name for kind in DEVICES.values() for name in kind.defaults})
