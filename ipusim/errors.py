"""The failures that users are expected to meet."""


class Error(Exception):
    """Bad usage or input. The message names the cause and, where there is one, the remedy."""


class LimitError(Error):
    """A model is past a limit, and no other way to compile it is to be tried."""


class DoesNotFitError(Error):
    """A tile needs more memory than it has."""


class RunError(Error):
    """The input was good but the run broke, as when an actor dies."""


class NotStaticError(Error):
    """A value is needed while compiling, and is known only when the program runs."""


class MissingInputError(NotStaticError):
    """A value is needed while compiling, and would be known if the user gave an input."""


class OtherSizeError(Error):
    """A run has met another size than its program was compiled for. Sessions act on its arguments: key and value."""


class WindowError(NotStaticError):
    """A Slice was compiled for one length, and the end of its axis cuts it short, or may do so unnoticed."""


class AfterCutError(Error):
    """A node cannot be lowered, and a size that the tiles have not confirmed may be to blame."""


class OffchipFullError(Error):
    """A chip would keep more in off-chip memory than it has."""
