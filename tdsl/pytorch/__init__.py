"""The `torch.compile` backend: `torch.compile(model, backend="tdsl")`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "tdsl.pytorch needs PyTorch: install the extra with `pip install 'tdsl[torch]'`",
        name="torch",
    ) from error

from tdsl.pytorch.compiler import FallbackWarning, UnsupportedError, backend
from tdsl.pytorch.segments import record_programs
from tdsl.released import publish as _publish

__all__ = ["FallbackWarning", "UnsupportedError", "backend", "record_programs"]
_publish(__name__)
