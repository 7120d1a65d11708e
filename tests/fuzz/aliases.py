"""Random nests of loops and branches that pass arrays among variables and write through each.

`python -m tests.fuzz.aliases --count N --seed S` runs a campaign. `loops.py` rebinds too seldom to
reach the ways in which arrays may be the same at several depths at once.
"""

import sys

from tests.fuzz import campaign, loops

check = loops.check

_OPENING = [*loops.OPENING, "    d, box, table, held = b, [c, a], {'u': b}, [c]"]
_ENDING = "s += (d + 3 * b + 5 * box[0] + 7 * box[1] + 9 * table['u']).sum() + np.sum(held)"
_PLACES = ("a", "b", "c", "d", "box[0]", "box[1]", "table['u']")


class Generator(loops.Generator):
    def __init__(self, seed):
        super().__init__(f"aliases {seed}")
        self.names = self.pick("bc", "bcd", *(self.random.sample(_PLACES, n) for n in (2, 3, 4)))

    def assignment(self):
        (x, y), at = self.random.sample(self.names, 2), self.pick("0", "i", "i")
        rare = [
            *(f"{x} += 1", f"{x} = {y} + 1", f"s += {x}[{at}]", f"{x} = {y}[::-1]"),
            *(f"{x}[1:] = {y}[:-1]", f"{x} = {y} if p[i] > 1 else {x}", f"k += {x} is {y}"),
            *(f"held.append({x})", f"row = {x}[1:]; {y}[1] += 1; row[0] *= 2"),
        ]
        return self.pick(
            *[f"{x}, {y} = {y}, {x}", f"{x} = {y}", f"{x}[{at}] += {self.pick(1, 10, 100)}"] * 3,
            f"{x}[{at}] += 1; {x}, {y} = {y}, {x}",
            *self.random.sample(rare, 2),
        )

    def region(self, depth):
        body = [(self.assignment(), []) for _ in range(self.pick(1, 2, 2, 3) - (depth == 0))]
        if self.chance((1, 0.3, 0)[depth]):
            at = self.random.randint(0, len(body))
            body[at:at] = self.region(depth + 1)
        if depth and self.chance(0.3):
            jump = [(self.pick("break", "continue"), [])] if self.chance(0.2) else []
            otherwise = [("else:", [(self.assignment(), [])])] if self.chance(0.3) else []
            return [("if p[i] % 2:", body + jump), *otherwise]
        trips = self.pick("n", "n - 1", "1, n - 1", "p[i]" if depth else "p[0]")
        return [(f"for {'ijl'[depth]} in range({trips}):", body)]


def generate(seed):
    return [*Generator(seed).region(0), (_ENDING, [])], "int64"


def text_of(statements):
    return loops.text_of(statements, _OPENING)


if __name__ == "__main__":
    sys.exit(campaign.main(sys.modules[__name__]))
