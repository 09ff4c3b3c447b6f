"""Every exception and warning that opforge raises on purpose."""


class OpforgeError(Exception):
    """Base class of opforge's errors."""


class SpecError(OpforgeError):
    """A spec cannot be read or is wrong. The message holds every located error of the file."""


class VariantError(OpforgeError, ValueError):
    """The requested op, variant or target does not exist, or a rule of the spec refuses it."""


class ArgumentError(OpforgeError, ValueError):
    """An argument has the wrong dtype, shape, strides, device or value."""


class BatchError(OpforgeError, IndexError):
    """A kernel met an id out of range or a bad offset, and skipped the lookup."""

    def __init__(self, message: str, feature: int = -1, position: int = -1, value: int = 0):
        super().__init__(message)
        self.feature, self.position, self.value = feature, position, value


class CheckpointError(OpforgeError):
    """A checkpoint cannot be written or read, or is not one of this group."""


class CompileError(OpforgeError):
    """A compiler is missing, or it refused generated source."""


class MissingKernelError(CompileError):
    """Compiling is off, and no bundle in use has a kernel that a call needs."""


class BundleError(OpforgeError):
    """A bundle is damaged or for another machine, or a module is too large for one."""


class DeviceError(OpforgeError):
    """The device cannot do what was asked."""


class OpforgeWarning(UserWarning):
    """Something works, but probably not as the caller expects."""
