"""Several modeled chips that run one op together."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from numbers import Real

from tdsl.ir.device import Device, as_grid
from tdsl.ir.errors import ScheduleError

_NAMED = {"n300": (1, 2), "t3000": (2, 4), "galaxy": (4, 8)}


@dataclass(frozen=True, init=False)
class Mesh(Device):
    """`shape[0]` by `shape[1]` copies of a modeled device, joined in a ring and sharing no memory.

    The figures that it has as a Device are those of one chip. A link carries `link_gb_per_second`
    each way; by default that is Wormhole's 12.5, less the packets' overhead.
    """

    shape: tuple[int, int] = (1, 1)
    link_gb_per_second: float = 11.9
    hop_seconds: float = 650e-9

    def __init__(
        self,
        device: Device | str,
        shape: tuple[int, int],
        *,
        link_gb_per_second: float = link_gb_per_second,
        hop_seconds: float = hop_seconds,
    ) -> None:
        chip = Device.named(device)
        if chip.kind != "tiled" or isinstance(chip, Mesh):
            raise ScheduleError(
                f"a Mesh is made of single modeled chips, and {chip.name} is not one"
            )
        rates = {"link_gb_per_second": link_gb_per_second, "hop_seconds": hop_seconds}
        for name, rate in rates.items():
            if not isinstance(rate, Real) or not 0 < rate < math.inf:
                raise ScheduleError(f"{name} must be a positive number, not {rate!r}")
        shape = as_grid(shape, "shape")
        vars(self).update({each.name: getattr(chip, each.name) for each in fields(chip)})
        vars(self).update(rates, shape=shape, name=f"{shape[0]} x {shape[1]} {chip.name}")

    @property
    def chips(self) -> int:
        """The number of chips."""
        return math.prod(self.shape)

    @staticmethod
    def named(name: str | Device) -> Mesh:
        """The boards "n300" (2 chips), "t3000" (8) and "galaxy" (32)."""
        if isinstance(name, Mesh):
            return name
        if not isinstance(name, str) or name not in _NAMED:
            raise ScheduleError(f"there is no mesh {name!r}; choose from {', '.join(_NAMED)}")
        return Mesh("wormhole_n150" if name == "galaxy" else "wormhole_n300", _NAMED[name])

    @staticmethod
    def names() -> tuple[str, ...]:
        """The names that `Mesh.named` accepts."""
        return tuple(sorted(_NAMED))


def chips_in(device: Device) -> int:
    return device.chips if isinstance(device, Mesh) else 1
