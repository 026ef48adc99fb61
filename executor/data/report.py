"""What a run tells of its data before the first step."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from pipeloom.executor.data.encoder import Encoder
from pipeloom.executor.data.packing import SampleRows
from pipeloom.executor.data.sources import Chain

_SHOWN_CHARACTERS = 400  # Of each part of the sample.
_WASTEFUL_FILL = 0.5


class DataReport(NamedTuple):
    """The counts after `sequences` are of JSON Lines."""

    sequences: int
    samples: int = 0  # Those that are used.
    cut: int = 0  # Their end is lost.
    split: int = 0  # Documents that go on in further sequences.
    dropped: int = 0  # Nothing in them counts, or nothing within `seq_len`.
    rewritten: int = 0  # Conversations that gave more than one sample.
    fill: float | None = None  # The share of their sequences that is not padding.
    example: tuple[tuple[str, bool], ...] = ()  # A sample's parts, and whether each counts.

    def to_dict(self) -> dict[str, object]:
        return {key: value for key, value in self._asdict().items() if key != "example"}

    def sentences(self, seq_len: int, pack: bool) -> Iterator[str]:
        sequences = f"{_counted(self.sequences, 'sequence')} of {seq_len:,} tokens"
        if self.fill is None:
            yield f"{sequences}."
            return
        yield f"{_counted(self.samples, 'sample')} in {sequences}, {self.fill:.0%} full."
        why = " (nothing in them counts within seq_len)" if self.dropped else ""
        yield f"{self.cut:,} cut to seq_len, {self.dropped:,} dropped{why}."
        if self.split:
            yield f"{_counted(self.split, 'long text')} split over several sequences."
        if self.rewritten:
            yield (
                f"{_counted(self.rewritten, 'conversation')} became several samples, since the "
                "chat template rewrites earlier turns."
            )
        if not pack and self.fill < _WASTEFUL_FILL:
            yield "--pack would fill the sequences."


def report_on(dataset: Chain, encoder: Encoder, empty_lines: bool = True) -> DataReport:
    """Lines that gave no sample count as dropped, unless the other side of a split counts them."""
    rows = dataset.rows
    if rows is None or not len(rows):
        return DataReport(len(dataset))
    counts, corpus = rows.layout.facts, rows.corpus.facts
    return DataReport(
        len(dataset),
        counts["samples"],
        counts["cut"],
        counts["split"],
        counts["dropped"] + (corpus["empty"] if empty_lines else 0),
        corpus["rewritten"] if empty_lines else 0,
        counts["inputs"] / (len(rows) * rows.seq_len),
        tuple(_example(rows, encoder)),
    )


def _example(rows: SampleRows, encoder: Encoder) -> Iterator[tuple[str, bool]]:
    """Decode what will be trained on, so that the sample shows a wrong template or mask."""
    start, inputs = rows.pieces(0)[0]
    tokens, counted = (
        rows.corpus.arrays[name].values[start : start + inputs + 1].tolist()
        for name in ("tokens", "counted")
    )
    end, shown = 0, 0
    for counts, run in groupby(counted):
        end += len([*run])
        # A part is decoded with all before it, since some tokenizers drop a leading space.
        text = encoder.decode(tokens[:end])
        part, shown = text[shown:], len(text)
        if len(part) > _SHOWN_CHARACTERS:
            part = f"{part[: _SHOWN_CHARACTERS // 2]} … {part[-_SHOWN_CHARACTERS // 2 :]}"
        yield part, counts


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
