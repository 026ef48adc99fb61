"""Tokenizes text and JSON Lines into the cache, a batch at a time."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeloom.executor.data.cache import Append, Entry, Facts, cached, content_hash, file_signature
from pipeloom.executor.data.encoder import Encoded, Encoder, Text
from pipeloom.executor.data.files import DataFile, TextReader
from pipeloom.executor.data.jsonl import texts_of_line
from pipeloom.simulator.base.errors import InputError

# Takes a title, and yields a function of the share that is done and of the work's description.
ProgressBar = Callable[[str], AbstractContextManager[Callable[[float, str], None]]]

# `first` is the first token that counts, and `record` numbers the lines that gave a sample.
# A document counts throughout, so it can go on in another sequence.
SAMPLE = np.dtype(
    [("start", "<i8"), ("length", "<i4"), ("first", "<i4"), ("record", "<i8"), ("document", "?")]
)

_BATCH_CHARACTERS = 1 << 19
_BATCH_TEXTS = 4096
_PARALLEL_CHUNKS = min(os.cpu_count() or 1, 4)

_Write = Callable[[Iterable[TextReader], Callable[[TextReader], None], Encoder, Append], Facts]


def no_progress_bar(title: str) -> AbstractContextManager[Callable[[float, str], None]]:
    return nullcontext(lambda share, work: None)


def tokenized_text(files: Sequence[DataFile], encoder: Encoder, bar: ProgressBar) -> Entry:
    """Return the files' `tokens` as one run, with the end token between two files."""
    return _tokenized(files, encoder, bar, _write_text, {})


def tokenized_samples(files: Sequence[DataFile], encoder: Encoder, bar: ProgressBar) -> Entry:
    """Return the samples' `tokens`, which of those are `counted`, and the table of `samples`."""
    dtypes = {"counted": np.dtype("?"), "samples": SAMPLE}
    return _tokenized(files, encoder, bar, _write_samples, dtypes)


def _tokenized(
    files: Sequence[DataFile],
    encoder: Encoder,
    bar: ProgressBar,
    write: _Write,
    dtypes: dict[str, np.dtype[Any]],
) -> Entry:
    signatures = [file_signature(file) for file in files]
    sizes = [file.path.stat().st_size for file in files]

    def write_entry(append: Append) -> Facts:
        with bar("Tokenizing") as show:
            readers = {TextReader(file): sum(sizes[:at]) for at, file in enumerate(files)}
            work = files[0].name.name if len(files) == 1 else f"{len(files)} files"

            def report(reader: TextReader) -> None:
                show((readers[reader] + reader.bytes_read) / max(1, sum(sizes)), work)

            facts = write(readers, report, encoder, append)
        for file, before in zip(files, signatures):
            if file_signature(file) != before:
                raise file.error("has changed while it was read. Start again once it is complete.")
        return facts

    token = np.dtype(np.min_scalar_type(encoder.vocab - 1)).newbyteorder("<")
    inputs = [*map(content_hash, files), *dtypes, encoder.fingerprint(with_template=bool(dtypes))]
    return cached(inputs, {"tokens": token} | dtypes, write_entry)


def _write_text(
    readers: Iterable[TextReader],
    report: Callable[[TextReader], None],
    encoder: Encoder,
    append: Append,
) -> Facts:
    for number, reader in enumerate(readers):
        if number and encoder.end_token is not None:
            append("tokens", np.array([encoder.end_token]))
        has_text, chunks = False, reader.chunks()
        while batch := [Text(chunk) for _, chunk in zip(range(_PARALLEL_CHUNKS), chunks)]:
            has_text = has_text or any(text.content.strip() for text in batch)
            for encoded in encoder.encode(batch):
                append("tokens", encoded.tokens)
            report(reader)
        if not has_text:
            raise InputError(f"{reader.file.name} is empty. Give a file with text in it.", "data")
    return {}


def _write_samples(
    readers: Iterable[TextReader],
    report: Callable[[TextReader], None],
    encoder: Encoder,
    append: Append,
) -> Facts:
    counts: Counter[str] = Counter(dict.fromkeys(("lines", "records", "empty", "rewritten"), 0))
    digest, start = hashlib.sha256(), 0
    for reader in readers:
        for batch in _batches(reader, encoder, counts):
            tokens, counted, samples = [], [], []
            for (record, text), encoded in zip(batch, encoder.encode([text for _, text in batch])):
                own, counts_in_loss = _with_mask(text, encoded, encoder.end_token)
                first = counts_in_loss.argmax() if counts_in_loss.any() else 0
                samples.append((start, len(own), first, record, text.counted is None))
                start += len(own)
                digest.update(np.where(counts_in_loss, own, ~own).astype("<i8").tobytes() + b"\n")
                tokens.append(own)
                counted.append(counts_in_loss)
            append("tokens", np.concatenate(tokens))
            append("counted", np.concatenate(counted))
            append("samples", np.array(samples, SAMPLE))
            report(reader)
    return {**counts, "digest": f"{start}-{digest.hexdigest()[:16]}"}


def _batches(
    reader: TextReader, encoder: Encoder, counts: Counter[str]
) -> Iterator[list[tuple[int, Text]]]:
    batch: list[tuple[int, Text]] = []
    characters = number = 0
    for number, line in reader.lines():
        try:
            texts = texts_of_line(line, encoder)
        except InputError as error:
            if error.key == "model":  # No line would do.
                raise
            raise reader.file.error(str(error), number) from None
        batch += [(counts["records"], text) for text in texts]
        counts.update(lines=1, records=int(bool(texts)), empty=int(not texts))
        counts.update(rewritten=int(len(texts) > 1))
        characters += sum(len(text.content) for text in texts)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_TEXTS:
            yield batch
            batch, characters = [], 0
    if not number:
        raise InputError(f"{reader.file.name} is empty. Give one JSON object a line.", "data")
    if batch:
        yield batch


def _with_mask(
    text: Text, encoded: Encoded, end_token: int | None
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return the sample's tokens, and which of them count: those with a character that does."""
    tokens, offsets = encoded
    counted = np.full(len(tokens), text.counted is None)
    for start, end in text.counted or ():
        assert offsets is not None
        # A tokenizer may leave spaces out of a range, so that of a token of spaces is empty.
        counted |= (offsets[:, 1] > start) & ((offsets[:, 0] < end) | (offsets[:, 1] == end))
    if not text.is_chat:
        if end_token is not None and tokens[-1:].tolist() != [end_token]:
            tokens, counted = np.append(tokens, end_token), np.append(counted, True)
        counted = np.logical_or.accumulate(counted)  # Also an end token that the tokenizer added.
    counted[:1] = False  # Nothing predicts the first token.
    return tokens, counted
