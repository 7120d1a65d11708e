"""Random nests of loops and branches that pass arrays among variables and write through each.

`python -m tests.fuzz.aliases --count N --seed S` runs a campaign. `loops.py` rebinds too seldom to
reach the ways in which arrays may be the same at several depths at once.
"""

import sys

from tests.fuzz import campaign, loops

check = loops.check


class Generator(loops.Generator):
    def __init__(self, seed):
        super().__init__(f"aliases {seed}")
        self.names = self.pick("bc", "bc", "bc", "abc", "bcd", "abcd")

    def assignment(self):
        (x, y), at = self.random.sample(self.names, 2), self.pick("0", "i", "i")
        return self.pick(
            *[f"{x}, {y} = {y}, {x}", f"{x} = {y}", f"{x}[{at}] += {self.pick(1, 10, 100)}"] * 5,
            f"{x}[{at}] += 1; {x}, {y} = {y}, {x}",
            self.pick(f"{x} += 1", f"{x} = {y} + 1", f"s += {x}[{at}]", f"{x} = {y}[::-1]"),
        )

    def region(self, depth):
        body = [(self.assignment(), []) for _ in range(self.pick(1, 2, 2, 3) - (depth == 0))]
        if self.chance((1, 0.3, 0)[depth]):
            at = self.random.randint(0, len(body))
            body[at:at] = self.region(depth + 1)
        if depth and self.chance(0.3):
            otherwise = [("else:", [(self.assignment(), [])])] if self.chance(0.3) else []
            return [("if p[i] % 2:", body), *otherwise]
        return [(f"for {'ijl'[depth]} in range({self.pick('n', 'n - 1', '1, n - 1')}):", body)]


def generate(seed):
    return [*Generator(seed).region(0), ("s += d.sum() + 3 * b.sum()", [])], "int64"


def text_of(statements):
    return loops.text_of(statements, [*loops.OPENING, "    d = b"])


if __name__ == "__main__":
    sys.exit(campaign.main(sys.modules[__name__]))
