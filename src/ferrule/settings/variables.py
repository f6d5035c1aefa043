"""Variables, from the environment and from a `.env` file."""

import io
import ipaddress
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ferrule.errors import SettingsError
from ferrule.settings.fields import nearest

logger = logging.getLogger("ferrule.settings")

MAX_ENV_FILE_BYTES = 1024 * 1024
ENVIRONMENT = "the environment"

# Names such as JWKS_URL are often another program's, so only those that start like our own are compared.
_OWN_PREFIXES = ("MCP", "MPC", "SIGN")


class Given(NamedTuple):
    """A value, with words that say where it came from: "PORT in the environment"."""

    value: object
    origin: str


class Variables:
    """The values of the `known` variables, from the environment and then from `env_file`."""

    def __init__(self, known: Collection[str], env_file: Path | None) -> None:
        self._known = known
        self._named: set[str] = set()
        self._misspelt: dict[str, str] = {}
        # Sorting puts `PORT` after `port`, so the exact spelling wins.
        self._layers = [self._layer(sorted(os.environ.items(), reverse=True), ENVIRONMENT)]
        # A folder of that name is somebody's virtual environment.
        if env_file is not None and env_file.exists() and not env_file.is_dir():
            self._layers.append(self._layer(_read(env_file, known), str(env_file)))

    def get(self, *names: str) -> Given | None:
        """The first of these synonyms in the environment, or else in the file."""
        return next((layer[name] for layer in self._layers for name in names if name in layer), None)

    def refuse_misspelling(self, name: str) -> None:
        """For a setting that has no value. An empty variable shows that its author knows the right name."""
        if name in self._misspelt and name not in self._named:
            raise SettingsError(
                f"{self._misspelt[name]} is not a setting. Did you mean {name}? "
                f"If it is meant for another program, add the line {name}= to the .env file."
            )

    def _layer(self, pairs: Iterable[tuple[str, str]], place: str) -> dict[str, Given]:
        layer = {}
        for typed, text in pairs:
            name, value = typed.upper(), text.strip()
            if name not in self._known:
                if value and (meant := _meant(name, self._known)):
                    logger.warning("%s in %s is not a setting. Did you mean %s?", typed, place, meant)
                    self._misspelt[meant] = f"{typed} in {place}"
                continue
            self._named.add(name)
            if name == "HOST" and value:
                value = _address(value, place)
            if value:
                layer[name] = Given(value, f"{name} in {place}")
            else:
                layer.pop(name, None)
        return layer


def _meant(name: str, known: Collection[str]) -> str | None:
    if name in known:
        return name
    return nearest(name, known, cutoff=0.87) if name.startswith(_OWN_PREFIXES) else None


def _address(host: str, place: str) -> str:
    """Shells export HOST as the machine's name, and binding to that would expose the server."""
    if host.lower() == "localhost":
        return "localhost"
    try:
        return str(ipaddress.ip_address(host.removeprefix("[").removesuffix("]")))
    except ValueError:
        level = logging.INFO if place == ENVIRONMENT else logging.WARNING
        logger.log(level, "HOST in %s is ignored: %r is not an IP address or localhost.", place, host)
        return ""


def _read(path: Path, known: Collection[str]) -> Iterator[tuple[str, str]]:
    from dotenv.parser import parse_stream

    for binding in parse_stream(io.StringIO(env_file_text(path), newline=None)):
        if binding.key is not None and binding.value is not None:
            yield binding.key, binding.value
        elif binding.error or binding.key is not None:
            # Other programs read this file too, so only a line that is meant for us must make sense to us.
            source = binding.original.string
            words = re.findall(r"\w+", source.upper())
            if name := next(filter(None, (_meant(word, known) for word in words)), None):
                line = binding.original.line + source[: len(source) - len(source.lstrip())].count("\n")
                raise SettingsError(
                    f"Line {line} of {path} cannot be read. Write it as {name}=value, and close any quote."
                )


def env_file_text(path: Path) -> str:
    """The text of a `.env` file, or a `SettingsError` that says how to save it."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_ENV_FILE_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_ENV_FILE_BYTES:
        raise SettingsError(f"{path} is over the limit of {MAX_ENV_FILE_BYTES} bytes.")
    if b"\0" in content:
        raise SettingsError(f"{path} looks like UTF-16. Save it as UTF-8.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from None
