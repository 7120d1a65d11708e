"""The error for a kernel that does not fit L1, with what would."""

from __future__ import annotations

from tdsl.ir.errors import ScheduleError
from tdsl.ir.specs import TILE, tiles_in
from tdsl.schedule.tiled.search import Search


def overflow(name: str, search: Search, room: int, residents: dict[str, int]) -> ScheduleError:
    device, schedule = search.context.device, search.context.schedule
    least = search.least(schedule.block, schedule.depth)
    sizes = {f"buffer {each.name}": size for each, size in least.fullest().items()}
    sizes |= {f"tensor {name}": size for name, size in residents.items()}
    sizes |= {"reserved": device.l1_reserved_bytes} if device.l1_reserved_bytes else {}
    sources = [source for stage in search.stages for source in stage.sources][-1:]
    return ScheduleError(
        "\n".join(
            [
                f"{name} needs {sum(sizes.values())} bytes of L1 a core, "
                f"and {device.name} has {device.l1_bytes}:",
                *(f"  {name}: {size} bytes" for name, size in sizes.items()),
                f"{_remedy(search, room, least.bytes, residents)} would fit",
                *(f'  File "{each.file}", line {each.line}' for each in sources),
            ]
        )
    )


def _remedy(search: Search, room: int, needed: int, residents: dict[str, int]) -> str:
    block, depth = search.context.schedule.block, search.context.schedule.depth
    while block or depth:
        if search.least(block, depth).bytes <= room:
            asked = {"block": block, "depth": depth}
            return f"Schedule({', '.join(f'{k}={v}' for k, v in asked.items() if v)})"
        largest = max(*(block or (0, 0)), depth or 0)
        if largest == TILE:
            break
        half = tiles_in(largest // 2) * TILE
        block = block and (min(block[0], half), min(block[1], half))
        depth = depth and min(depth, half)
    larger = f"a Device with l1_bytes={search.context.device.l1_bytes - room + needed}"
    if needed <= room + sum(residents.values()):
        return f"Keeping {', '.join(residents)} in DRAM with tdsl.Memory(), or {larger},"
    return "A" + larger[1:]
