class CollectorError(Exception):
    """An expected failure. Its text says what failed, on what, and what to try."""


class AbsentError(CollectorError):
    """This node does not have the sensor, which is no fault."""
