"""The failures that the command line reports in a line or two, without a traceback."""


class InputError(ValueError):
    """Settings or files that cannot be used, found before any training. Exit status 2."""


class OtherRunError(InputError):
    """A folder holds something other than the run that was asked for."""


class DamagedError(InputError):
    """A file of ours is missing, cut short or garbled. Whoever can make it again catches this."""


class RunError(RuntimeError):
    """A run that cannot go on. Its last good checkpoint is intact. Exit status 1."""


class Terminated(BaseException):
    """SIGTERM came, and the run has saved its work. Exit status 143."""
