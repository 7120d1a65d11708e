"""Running ONNX models: `tdsl.onnx.load(path)(**inputs)`."""

try:
    import onnx  # noqa: F401
except ImportError as error:
    raise ModuleNotFoundError(
        "tdsl.onnx needs the onnx package: install the extra with `pip install 'tdsl[onnx]'`",
        name="onnx",
    ) from error

from tdsl.onnx.backend import Backend
from tdsl.onnx.errors import ModelError, UnsupportedError
from tdsl.onnx.model import Model, load
from tdsl.released import publish as _publish

__all__ = ["Backend", "Model", "ModelError", "UnsupportedError", "load"]
_publish(__name__)
