"""Expected failures. Their text is shown as it is; anything else is a bug and keeps its traceback."""


class HpcpowerError(Exception):
    """Says what failed, on what, and what to try."""


class InputError(HpcpowerError):
    """A file, option or setting cannot be used as given."""


class NotFoundError(HpcpowerError):
    """No such job or node."""


class DeniedError(HpcpowerError):
    """The caller may not do this."""


class UnavailableError(HpcpowerError):
    """The daemon, the scheduler or the store did not answer; trying later may work."""
