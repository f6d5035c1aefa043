"""Sentence embeddings from an ONNX model, for tool search. It needs the extra `search`."""

import dataclasses
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

MAX_TOKENS = 128
_BATCH = 32
# Both scores are scaled to run from 0 to 1. Meaning leads, and words decide between tools that are alike.
_WEIGHT_OF_WORDS = 0.2


class Embedder:
    """A model with `tokenizer.json` and `onnx/model.onnx`, from a folder or from the Hugging Face Hub."""

    def __init__(self, model: str) -> None:
        def file(name: str) -> str:
            return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

        self._tokenizer = Tokenizer.from_file(file("tokenizer.json")).compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(file("onnx/model.onnx"), options)
        self._known: dict[str, Any] = {}

    def embed(self, texts: Sequence[str]) -> Any:
        """One row of length 1 for each text."""
        encoded = self._tokenizer.encode_batch(texts, padding=Padding(), truncation=Truncation(MAX_TOKENS))
        ids = numpy.array([each.ids for each in encoded], numpy.int64)
        mask = numpy.array([each.attention_mask for each in encoded], numpy.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": numpy.zeros_like(ids)}
        tokens = self._session.run(
            None, {each.name: inputs[each.name] for each in self._session.get_inputs()}
        )[0]
        sums = (tokens * mask[:, :, None].astype(tokens.dtype)).sum(axis=1)
        return sums / numpy.linalg.norm(sums, axis=1, keepdims=True)

    def index(self, texts: Sequence[str], stopping: threading.Event) -> "Vectors | None":
        """Embed the texts that the last call did not have."""
        new = sorted(set(texts) - self._known.keys(), key=len)
        for start in range(0, len(new), _BATCH):
            if stopping.is_set():
                return None
            batch = new[start : start + _BATCH]
            self._known.update(zip(batch, self.embed(batch), strict=True))
        self._known = {text: self._known[text] for text in texts}
        return Vectors(self, numpy.array([self._known[text] for text in texts])) if texts else None


@dataclasses.dataclass
class Vectors:
    """The embeddings of a list of tools."""

    embedder: Embedder
    rows: Any

    def rank(self, query: str, by_words: Sequence[tuple[int, float]]) -> Iterator[int]:
        """Every tool's number, best first."""
        closeness = self.rows @ self.embedder.embed([query])[0]
        scores = (1 - _WEIGHT_OF_WORDS) * (closeness - closeness.min()) / (numpy.ptp(closeness) or 1)
        if by_words:
            numbers, points = zip(*by_words, strict=True)
            scores[list(numbers)] += _WEIGHT_OF_WORDS * numpy.array(points) / points[0]
        return map(int, numpy.argsort(-scores))
