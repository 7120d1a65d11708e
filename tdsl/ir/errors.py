"""The errors that users see. Each also derives from the builtin that NumPy would raise."""


class Error(Exception):
    """The base of every error that tdsl raises for a mistake in its input."""


class ShapeError(Error, ValueError):
    """Shapes do not fit the operation."""


class DTypeError(Error, TypeError):
    """The operation is not defined for these dtypes."""


class TraceError(Error, TypeError):
    """The function did something that cannot be compiled."""


class ScheduleError(Error, ValueError):
    """The program cannot be laid out on the device as asked."""


class BoundsError(Error, IndexError):
    """An index is out of range."""


class WriteError(Error, ValueError):
    """An array that the call would write to is read-only, or overlaps another."""


class OptionError(Error, ValueError):
    """An option or a setting has a value that it cannot take."""


class DeviceError(Error, RuntimeError):
    """The device is not there, or its driver reported a failure."""


class RecompileWarning(UserWarning):
    """An op keeps being compiled again, for the same cause."""


class ConversionWarning(UserWarning):
    """An op reads the values of a labelled array, and so does not follow its library's rules."""
