"""Logs on standard error, one line a record."""

import contextlib
import json
import logging
import re
import sys
from collections.abc import Iterator
from datetime import UTC, datetime

from opentelemetry import trace

from ferrule.runs.call import add_task_id
from ferrule.settings import Settings

_CHATTY = ("mcp", "uvicorn", "httpx2", "httpcore2", "sse_starlette", "watchfiles", "pgqueuer")
_STANDARD = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime", "color_message"}
# What could start a forged line, drive a terminal, reorder the text, or fail to encode.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _time(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        task = f" [task {task_id}]" if (task_id := getattr(record, "task_id", None)) else ""
        lines = [f"{_time(record)} {record.levelname:<7} {record.name}{task}: {record.getMessage()}"]
        # A traceback is unreadable on one line. The margin keeps its text from passing for a record.
        for detail in (record.exc_info and self.formatException(record.exc_info), record.stack_info):
            if detail:
                lines += [f"  | {line}" for line in detail.split("\n")]
        return "\n".join(map(_escape, lines))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        span = trace.get_current_span().get_span_context()
        if span.is_valid:
            fields["trace_id"] = trace.format_trace_id(span.trace_id)
            fields["span_id"] = trace.format_span_id(span.span_id)
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            fields["stack"] = record.stack_info
        for name, value in vars(record).items():
            if name not in _STANDARD:
                fields.setdefault(str(name), _jsonable(value))
        return json.dumps(fields, default=str)


def _jsonable(value: object) -> object:
    try:
        json.dumps(value, default=str, allow_nan=False)
    except (TypeError, ValueError):
        return repr(value)
    return value


def configure_logging(settings: Settings) -> None:
    """Send logs to standard error, unless the app has given the root logger a handler of its own."""
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    root = logging.getLogger()
    if all(isinstance(handler.formatter, _Plain | _Json) for handler in root.handlers):
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(_Json() if settings.log_format == "json" else _Plain())
        handler.addFilter(add_task_id)
        logging.basicConfig(level=level, handlers=[handler], force=True)
        logging.captureWarnings(True)
    logging.getLogger("ferrule").setLevel(level)
    for name in _CHATTY:
        # Even their debug logs stay off, since they hold whole messages and headers.
        logging.getLogger(name).setLevel(max(level, logging.WARNING))


@contextlib.contextmanager
def held_back() -> Iterator[list[logging.LogRecord]]:
    """Collect what reading the settings logs, since the settings say how to write it."""
    records: list[logging.LogRecord] = []
    logger = logging.getLogger("ferrule.settings")
    level = logger.level

    def hold(record: logging.LogRecord) -> bool:
        records.append(record)
        return False

    logger.addFilter(hold)
    logger.setLevel(logging.DEBUG)
    try:
        yield records
    finally:
        logger.removeFilter(hold)
        logger.setLevel(level)


def release(records: list[logging.LogRecord]) -> None:
    """Log the records that `held_back` collected."""
    for record in records:
        logger = logging.getLogger(record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)
