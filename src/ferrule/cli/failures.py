"""What a person sees when a command fails: one line for a mistake, their own frames for their own bug."""

import sysconfig
import traceback
from pathlib import Path

import click

from ferrule.cli.targets import TargetError
from ferrule.cli.text import printable
from ferrule.errors import DefinitionError, SettingsError, StoreError

LIBRARIES = (Path(__file__).parents[1], *map(Path, map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))))


class Failure(click.ClickException):
    """The command could not do its job. The message may quote a server or a file."""

    def format_message(self) -> str:
        """The message, made safe for a terminal."""
        return printable(self.message)


def sole_cause(error: BaseException) -> BaseException:
    """The error without the groups that task groups wrapped it in."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def explain(error: BaseException) -> BaseException:
    """The exception to raise in place of `error`, which click then prints and turns into an exit code."""
    error = sole_cause(error)
    if isinstance(error, click.ClickException | click.Abort | click.exceptions.Exit | BrokenPipeError):
        return error

    if isinstance(error, TargetError | SettingsError | StoreError):
        return Failure(str(error))
    if isinstance(error, DefinitionError):
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
        return Failure("".join([f"{error}\n", *traceback.format_list(own[-1:])]).rstrip())
    click.echo(printable(users_traceback(error)), err=True)
    return click.exceptions.Exit(1)


def users_traceback(error: BaseException) -> str:
    """The traceback from the first frame in the user's code. With none, the fault is ours: show all."""
    report = traceback.TracebackException.from_exception(error)
    first = next((index for index, frame in enumerate(report.stack) if _is_users(frame.filename)), None)
    if first is not None or isinstance(error, SyntaxError):
        del report.stack[:first]
    return "".join(report.format()).rstrip()


def _is_users(filename: str) -> bool:
    return not filename.startswith("<") and not any(map(Path(filename).is_relative_to, LIBRARIES))
