"""The disk cache: bytes by key. Whatever goes wrong in here only costs time.

Entries hold machine code, so they live in a directory that only the user can write to, and each
starts with a checksum of its key and contents. The least recently used go first.
"""

from __future__ import annotations

import hashlib
import logging
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import llvmlite
import numpy as np

MOST_BYTES = 256 << 20
_SHARDS = 16  # a write tidies only its own, which keeps that quick
_SUFFIX = ".tdsl"
_log = logging.getLogger("tdsl")


def _compiler_digest() -> bytes:
    """Taken at import, so that it describes the code that is running even if that is edited."""
    versions = sys.version, np.__version__, llvmlite.__version__
    digest = hashlib.sha256(repr(versions).encode())
    for folder, inner, files in os.walk(Path(__file__).parents[1]):
        inner[:] = sorted(name for name in inner if name != "__pycache__")
        for name in sorted(name for name in files if name.endswith(".py")):
            status = os.stat(os.path.join(folder, name))  # as Python checks its own bytecode
            digest.update(f"{name} {status.st_size} {status.st_mtime_ns}".encode())
    return digest.digest()


_COMPILER = _compiler_digest()


def key_of(*parts: str) -> str:
    """A key for something that this very compiler makes from `parts`."""
    return hashlib.sha256(_COMPILER + ascii(parts).encode()).hexdigest()[:40]


def directory() -> Path:
    if chosen := os.environ.get("TDSL_CACHE_DIR"):
        return Path(chosen)
    usual = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(usual or os.path.expanduser("~/.cache")) / "tdsl"


def entries() -> dict[Path, int]:
    """The bytes of each file that the cache has made."""
    sizes = {}
    for path in directory().glob(f"[0-9a-f]/*{_SUFFIX}"):
        with suppress(FileNotFoundError):  # another process evicted it
            sizes[path] = path.stat().st_size
    return sizes


def _path(key: str) -> Path:
    return directory() / key[0] / (key + _SUFFIX)


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _is_private(status: os.stat_result) -> bool:
    return os.name == "nt" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def read(key: str) -> bytes | None:
    path = _path(key)
    try:
        with open(path, "rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                _log.warning("ignoring %s, which another user could have written", path)
                return None
            checksum, contents = file.read(32), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, contents):
        _log.info("ignoring %s, which is damaged", path)
        return None
    with suppress(OSError):
        os.utime(path)
    return contents


def write(key: str, contents: bytes) -> None:
    path = _path(key)
    partial = path.with_name(f"{key}.{os.getpid()}-{threading.get_ident()}{_SUFFIX}")
    try:
        directory().mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_checksum(key, contents) + contents)
        os.replace(partial, path)
        _evict(path.parent)
    except OSError as error:
        _log.info("could not write to the disk cache: %s", error)
        with suppress(OSError):
            partial.unlink()


def _evict(shard: Path) -> None:
    """This also removes, in time, what a killed process left half written."""
    with os.scandir(shard) as listing:
        entries = [(entry.stat(), entry.path) for entry in listing if entry.name.endswith(_SUFFIX)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total += max(status.st_size, 64 << 10)  # the least charge bounds the number of files
        if total > MOST_BYTES // _SHARDS:
            os.unlink(path)
