"""The log, which goes to standard error in every program."""

import logging
import sys

import structlog


def set_up_logging(level: str, process: str) -> None:
    """One line an event, with every value quoted, so that a job's name cannot pose as an event."""
    # It would repeat, unquoted, each error of a full disk that we report once.
    logging.getLogger("psycopg").setLevel(logging.ERROR)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            lambda _logger, _name, event: {**event, "process": process},
            structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )


def keep_off_standard_output() -> None:
    """For a command, whose results go there. Called only by code that logs, since structlog is slow to load."""
    if not structlog.is_configured():
        set_up_logging("warning", "hpcpowerctl")
