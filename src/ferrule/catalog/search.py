"""Ranks tools for a query: by words with SQLite's full-text search and, given a model, by meaning too."""

import asyncio
import contextlib
import importlib.util
import logging
import re
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ferrule.catalog.tool import Tool
from ferrule.errors import SettingsError

if TYPE_CHECKING:
    from ferrule.catalog.embeddings import Embedder, Vectors

logger = logging.getLogger("ferrule.search")

MAX_QUERY_WORDS = 64
EMBEDDING_WAIT_SECONDS = 20

# Splits getHTTPStatus and get_status alike. Scripts that write no spaces are indexed by the character.
_WORD = re.compile(r"[\u3040-\u9fff]|[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z\u3040-\u9fff]+|\d+")
_STOP_WORDS = frozenset(
    """a about am an and any are as at be been but by can could did do does for from had has have he her him
    his how i if in into is it its just m me my need of on or our please s she should so some such t than
    that the their them then there these they this those to us ve very want was we were what when where
    which who why will with would you your""".split()  # noqa: SIM905
)
_EXTRA = ("onnxruntime", "tokenizers", "huggingface_hub")
_MAX_TEXT = 4000
_SEARCH = "SELECT rowid, -bm25(tools, 2, 1, 0.3) AS score FROM tools WHERE tools MATCH ? ORDER BY score DESC"


def words_of(text: str) -> list[str]:
    """Text or a name, as separate words."""
    return _WORD.findall(text)


class WordIndex:
    """BM25 over stemmed words. A word in the name counts most, and one in an argument least."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._db.execute(
            "CREATE VIRTUAL TABLE tools USING fts5(name, about, arguments, "
            "content='', tokenize='porter unicode61')"
        )
        rows = ((number, *map(_indexed, _texts(tool))) for number, tool in enumerate(tools))
        with self._db:
            self._db.executemany(
                "INSERT INTO tools (rowid, name, about, arguments) VALUES (?, ?, ?, ?)", rows
            )

    def scores(self, query: str) -> Iterator[tuple[int, float]]:
        """The numbers of the tools that have any of the query's words, best first."""
        words = list(dict.fromkeys(_indexed(query).split()))[:MAX_QUERY_WORDS]
        # Words hold only letters and digits, so in quotes none can be an operator.
        return self._db.execute(_SEARCH, [" OR ".join(f'"{word}"' for word in words)]) if words else iter(())


class ToolSearch:
    """Indexes the tools that it is given, again whenever it is given another list."""

    def __init__(self, model: str | None) -> None:
        if model is not None and not all(map(importlib.util.find_spec, _EXTRA)):
            raise SettingsError('MCP_SEARCH_MODEL needs the extra "search": pip install "ferrule[search]".')
        self._model = model
        self._embedder: Embedder | None = None
        self._stopping = threading.Event()
        self._tools: Sequence[Tool] | None = None
        self._words: asyncio.Future[WordIndex]
        self._vectors: asyncio.Task[Vectors | None] | None = None

    def index(self, tools: Sequence[Tool]) -> None:
        """Start to index these tools, unless they are those of the last call."""
        if tools is not self._tools:
            self._tools, self._words = tools, asyncio.ensure_future(asyncio.to_thread(WordIndex, tools))
            if self._model is not None:
                self._vectors = asyncio.create_task(self._embed(self._model, tools, self._vectors))

    async def rank(self, tools: Sequence[Tool], query: str) -> Iterator[Tool]:
        """The tools that match, best first. A tool whose name is the query comes before all."""
        self.index(tools)
        building, embedding, vectors = self._words, self._vectors, None
        words = await asyncio.shield(building)
        if embedding is not None:
            with contextlib.suppress(TimeoutError):
                vectors = await asyncio.wait_for(asyncio.shield(embedding), EMBEDDING_WAIT_SECONDS)
        numbers: Iterator[int]
        if vectors is None:
            numbers = (number for number, _ in words.scores(query))
        else:
            numbers = await asyncio.to_thread(vectors.rank, query, list(words.scores(query)))
        return _named_first(tools, query.strip().casefold(), numbers)

    def close(self) -> None:
        """Stop embedding."""
        self._stopping.set()
        if self._vectors is not None:
            self._vectors.cancel()

    async def _embed(
        self, model: str, tools: Sequence[Tool], earlier: "asyncio.Task[Vectors | None] | None"
    ) -> "Vectors | None":
        from ferrule.catalog.embeddings import Embedder

        if earlier is not None:
            await earlier
        try:
            self._embedder = self._embedder or await asyncio.to_thread(Embedder, model)
            texts = [f"{' '.join(words_of(name))}: {about}" for name, about, _ in map(_texts, tools)]
            return await asyncio.to_thread(self._embedder.index, texts, self._stopping)
        except Exception as error:
            logger.error("Tools are searched by words only, since MCP_SEARCH_MODEL did not load: %r", error)
            return None


def _named_first(tools: Sequence[Tool], name: str, numbers: Iterator[int]) -> Iterator[Tool]:
    named = [] if " " in name else [tool for tool in tools if tool.name.casefold() == name]
    yield from named
    yield from (tools[number] for number in numbers if tools[number] not in named)


def _texts(tool: Tool) -> tuple[str, str, str]:
    listing = tool.listing(True)
    fields = (listing["inputSchema"].get("properties") or {}).items()
    arguments = " ".join(f"{n} {f.get('description', '') if isinstance(f, dict) else ''}" for n, f in fields)
    about = f"{listing.get('title', '')} {listing.get('description', '')}".strip()
    return tool.name, about[:_MAX_TEXT], arguments[:_MAX_TEXT]


def _indexed(text: str) -> str:
    """A word like GitHub is there whole as well as in parts, so that either spelling finds it."""
    whole = [word for word in re.findall(r"[A-Za-z]+", text) if not word[1:].islower() and not word.isupper()]
    return " ".join(word for word in map(str.casefold, [*words_of(text), *whole]) if word not in _STOP_WORDS)
