"""What goes wrong with a model, as opposed to its inputs."""

from tdsl.ir.errors import Error


class ModelError(Error, ValueError):
    """The file or proto is not a valid ONNX model."""


class UnsupportedError(Error, NotImplementedError):
    """The model is valid, but needs something that tdsl lacks. The message lists all of it."""
