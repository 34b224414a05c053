"""The exceptions fuser raises. They live at the bottom of the import order so that every layer can use them."""


class FuserError(Exception):
    """The base of every error that fuser raises on purpose."""


class ArgumentError(FuserError):
    """An argument of a call is of a kind, or on a device, that the function cannot take."""


class IRError(FuserError):
    """An op's operands break its rule on shapes or dtypes, or a fusion is malformed."""


class TraceError(FuserError):
    """A function does something that the tracer cannot record."""


class ScheduleError(FuserError):
    """No legal schedule satisfies the pinned fields on this target."""


class CheckpointError(FuserError):
    """A checkpoint cannot be read or written, or does not fit the model."""


class CompileError(FuserError):
    """The toolchain rejected a kernel."""


class LaunchError(FuserError):
    """The CUDA driver, or the simulator in its place, reported a fault."""
