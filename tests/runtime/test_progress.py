"""The bar that a long compile draws."""

import io
import sys
import threading

import numpy as np
import pytest

import tdsl
from tdsl.runtime.cache import binary, progress


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.drawn = lambda: is_terminal, threading.Event()

    def write(self, text):
        if "compiling" in text:
            self.drawn.set()
        return super().write(text)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_progress(monkeypatch, is_terminal):
    stream, build = Stream(is_terminal), binary.build

    def slow_build(*args):
        stream.drawn.wait(60 if is_terminal else 0.05)
        return build(*args)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(binary, "build", slow_build)

    @tdsl.op
    def slow(x):
        return x + 1

    slow.cache_clear()
    assert slow(np.ones(2)).tolist() == [2, 2]
    assert ("tdsl is compiling slow" in stream.getvalue()) == is_terminal
