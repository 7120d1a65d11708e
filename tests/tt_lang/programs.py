"""Random programs, devices and schedules, each drawn from a seed."""

import random

import numpy as np

import tdsl
from tests.tt_lang.harness import normal

_UNARY = [
    "np.tanh({})",
    "tdsl.relu({})",
    "tdsl.gelu({})",
    "np.exp(-abs({}))",
    "np.log(abs({}) + 1)",
    "np.sqrt({0} * {0} + 1)",
    "1 / (2 + np.sin({}))",
    "np.where({0} > 0, np.sqrt({0} + 1) - 1, {0} * 0.25)",
    "tdsl.softmax({}, -1) * 8",
    "tdsl.softmax({}, -2) * 8",
    "{0} - {0}.max(-1, keepdims=True)",
    "{0} - {0}.min(-2, keepdims=True)",
    "{0} - {0}.mean(-2, keepdims=True)",
    "tdsl.layer_norm({0}, {0}.shape[-1:])",
    "{0} / np.sqrt(({0} * {0}).mean(-1, keepdims=True) + 1)",
]
_BINARY = ["{} + {}", "{} - {}", "{} * {}", "np.maximum({}, {})", "{} / (abs({}) + 1)"]
_ENDINGS = ["{}"] * 5 + ["{}.sum(-1)", "{}.max(-2)", "{}.mean()", "{}.sum(-1, keepdims=True)"]


class Case:
    """With an even seed, every extent is whole tiles."""

    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.is_whole, self.arrays = seed % 2 == 0, []
        batch = draw.choice([(), (), (), (2,), (3,)])
        rows, columns = self._extent(), self._extent()
        values, lines = [self._argument(*batch, rows, columns)], []
        for number in range(draw.randint(1, 4)):
            last, kind = values[-1], draw.random()
            if kind < 0.35:
                text = draw.choice(_UNARY).format(last)
            elif kind < 0.6:
                shapes = [(*batch, rows, columns), (rows, columns), (columns,), (rows, 1), (1, 1)]
                is_old = len(values) > 1 and draw.random() < 0.4
                other = values[-2] if is_old else self._argument(*draw.choice(shapes))
                text = draw.choice(_BINARY).format(*draw.sample([last, other], 2))
            elif kind < 0.92:
                width, lead, values = self._extent(), draw.choice([(), batch]), []
                if draw.random() < 0.3:
                    right = f"{self._argument(*lead, width, columns)}.mT"
                else:
                    right = self._argument(*lead, columns, width)
                text, columns = f"{last} @ {right} * 0.125", width
            else:
                text, rows, columns, values = f"np.tanh({last}).mT", columns, rows, []
            values.append(f"v{number}")
            lines.append(f"v{number} = {text}")
        lines.append("return " + draw.choice(_ENDINGS).format(values[-1]))
        names = ", ".join(f"a{number}" for number in range(len(self.arrays)))
        self.text = "\n    ".join([f"def program({names}):", *lines])
        scope = {"np": np, "tdsl": tdsl}
        exec(self.text, scope)
        self.function, self.options = scope["program"], self._options()

    def _extent(self):
        tiles = self.draw.choice([1, 2, 2, 3, 4, 4, 6])
        return 32 * tiles - (0 if self.is_whole else self.draw.choice([0, 1, 13, 27]))

    def _argument(self, *shape):
        self.arrays.append(normal(*shape, seed=len(self.arrays)))
        return f"a{len(self.arrays) - 1}"

    def _options(self):
        draw = self.draw
        grid = draw.randint(1, 3), draw.randint(1, 3)
        device = tdsl.Device("drawn", grid=grid, l1_bytes=draw.choice([128, 256, 1024]) << 10)
        fields = {
            "block": (32 * draw.randint(1, 2), 32 * draw.randint(1, 2)),
            "depth": 32 * draw.randint(1, 3),
            "grid": (draw.randint(1, grid[0]), draw.randint(1, grid[1])),
            "row_wise": True,
            "fuse": False,
        }
        schedule = tdsl.Schedule(**{k: v for k, v in fields.items() if draw.random() < 0.25})
        dtype = draw.choice(["float32", "float32", "bfloat16", "bfloat8_b"])
        is_plain = dtype != "bfloat8_b" and draw.random() < 0.25
        return {"device": device, "schedule": schedule, "dtype": dtype, "plain": is_plain}
