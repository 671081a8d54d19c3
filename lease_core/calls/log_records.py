"""Carries a worker's log records to its client's handlers, and the client's levels to the worker.

Records travel as lines of JSON: an actor's go to whoever calls it, and that client may lack a record's classes.
"""

import contextlib
import json
import logging
from typing import Any

from lease_core.calls.wire import LogLevels

# A level that no record has. `logging` forgets its answer for it whenever any level is set.
_PROBE = -7470
_formatter = logging.Formatter()
_levels = LogLevels((), 0, False)


def current_levels() -> LogLevels:
    """The same object for as long as nothing has changed. Cheap enough for every call."""
    global _levels
    root = logging.root
    if _PROBE not in root._cache or bool(root.handlers) != _levels.has_root_handler:  # type: ignore[attr-defined]
        root._cache[_PROBE] = False  # type: ignore[attr-defined]
        loggers = [root, *root.manager.loggerDict.copy().values()]
        named = tuple(
            (one.name, one.level) for one in loggers if isinstance(one, logging.Logger) and (one.level or one is root)
        )
        _levels = LogLevels(named, root.manager.disable, bool(root.handlers))
    return _levels


def encode(record: logging.LogRecord, is_optional: bool) -> bytes:
    """An optional one is dropped where the client has no handler, as its logger has a `NullHandler`."""
    fields = {name: _plain(value) for name, value in vars(record).items() if name not in ("msg", "args", "exc_info")}
    fields["msg"], fields["args"] = _template(record)
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = _formatter.formatException(record.exc_info)
    return json.dumps([fields, is_optional], default=str).encode() + b"\n"


def deliver(lines: bytes) -> None:
    for line in lines.splitlines():
        # Long lines that a call's forked children wrote at once can be mixed up.
        with contextlib.suppress(json.JSONDecodeError):
            fields, is_optional = json.loads(line)
            logger = _nearest_logger(str(fields["name"]))
            if not is_optional or logger.hasHandlers():
                fields["args"] = tuple(args) if isinstance(args := fields["args"], list) else args
                if fields["levelname"] == f"Level {fields['levelno']}":
                    fields["levelname"] = logging.getLevelName(fields["levelno"])
                logger.handle(logging.makeLogRecord(fields))


def _template(record: logging.LogRecord) -> tuple[str, object]:
    """The client's filters may work on the arguments, such as to hide a password. They go apart if they can."""
    message = record.getMessage()
    with contextlib.suppress(TypeError, ValueError, LookupError):
        args = json.loads(json.dumps(record.args, default=str))
        if args and str(record.msg) % (tuple(args) if isinstance(args, list) else args) == message:
            return str(record.msg), args
    return message, ()


def _plain(value: Any) -> object:
    if value is None or isinstance(value, (str, int, float)):
        return value
    try:
        json.dumps(value, default=str)
    except (TypeError, ValueError):
        return str(value)
    return value


def _nearest_logger(name: str) -> logging.Logger:
    """Makes none, since a library that is imported later may want its logger to be of its own class."""
    while name:
        if isinstance(logger := logging.root.manager.loggerDict.get(name), logging.Logger):
            return logger
        name = name.rpartition(".")[0]
    return logging.root
