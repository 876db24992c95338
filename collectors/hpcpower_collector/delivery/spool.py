"""Samples that the daemon has not acknowledged yet.

Every run of the collector numbers its samples in a new stream, so no number can be used twice, whatever became of the
disk. A segment file carries its stream in its name, and a later run sends it under that stream.
"""

import contextlib
import os
import re
import struct
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hpcpower_collector.system import Problem, names_in
from hpcpower_proto.v1 import telemetry_pb2 as pb

SEGMENT_BYTES = 128 << 10  # also about the most that one request carries
MEMORY_BYTES = 4 << 20  # for what the disk will not take

_FRAME = struct.Struct("<II")  # length and checksum of the record
_RECORD = struct.Struct("<Qd")  # sequence and uptime, then the sample
_NAME = re.compile(r"([0-9]{12})-([0-9a-f]{32})-([0-9a-f]+)\.spool")


class Batch(NamedTuple):
    stream_id: str
    samples: list[pb.NodeSample]
    backlog: int


@dataclass(eq=False)
class _Segment:
    path: Path
    stream_id: str
    boot: str
    last_sequence: int = 0
    waiting: int = 0  # its last so many samples
    size: int = 0
    unwritten: bytearray = field(default_factory=bytearray)  # its tail, once a write has failed

    def read(self) -> bytes:
        try:
            written = self.path.read_bytes()[: self.size - len(self.unwritten)]
        except OSError:
            written = b""
        return written + self.unwritten


def _records(data: bytes) -> Iterator[tuple[int, float, bytes]]:
    """Up to the first that is torn or damaged."""
    offset = 0
    while offset + _FRAME.size <= len(data):
        length, checksum = _FRAME.unpack_from(data, offset)
        offset += _FRAME.size + length
        record = data[offset - length : offset]
        if len(record) < _RECORD.size or zlib.crc32(record) != checksum:
            return
        sequence, uptime_s = _RECORD.unpack_from(record)
        yield sequence, uptime_s, record[_RECORD.size :]


class Spool:
    def __init__(self, folder: Path, limit_bytes: int, boot: str) -> None:
        self.stream_id = os.urandom(16).hex()
        self.dropped = 0
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._boot = boot
        self._sequence = self._number = 0
        self._segments: list[_Segment] = []
        self._lock = threading.Lock()
        self._problem = Problem("spool")
        self._overflow = Problem("spool")
        for match in filter(None, map(_NAME.fullmatch, sorted(names_in(folder)))):
            self._number = int(match[1])
            self._adopt(_Segment(folder / match[0], match[2], match[3]))

    def append(self, sample: pb.NodeSample, clock_ahead_s: float) -> None:
        """Takes a sample whose end_time is an uptime; the wall clock is clock_ahead_s ahead of that."""
        with self._lock:
            self._sequence = sample.sequence = self._sequence + 1
            uptime_s = sample.end_time
            sample.end_time += clock_ahead_s
            record = _RECORD.pack(self._sequence, uptime_s) + sample.SerializeToString()
            data = _FRAME.pack(len(record), zlib.crc32(record)) + record
            segment = self._open_segment()
            if segment.unwritten or not self._write(segment.path, data):
                segment.unwritten += data
            segment.last_sequence = self._sequence
            segment.waiting += 1
            segment.size += len(data)
            self._trim()

    def oldest(self, clock_ahead_s: float) -> Batch:
        """Times from this boot are worked out afresh from uptimes, so a step of the wall clock does not show."""
        with self._lock:
            while self._segments:
                segment = self._segments[0]
                samples = []
                for sequence, uptime_s, data in _records(segment.read()):
                    if sequence > segment.last_sequence - segment.waiting:
                        samples.append(pb.NodeSample.FromString(data))
                        if segment.boot == self._boot:
                            samples[-1].end_time = uptime_s + clock_ahead_s
                if samples:
                    return Batch(segment.stream_id, samples, sum(s.waiting for s in self._segments) - len(samples))
                self._drop(segment)
            return Batch(self.stream_id, [], 0)

    def acknowledge(self, stream_id: str, sequence: int) -> None:
        with self._lock:
            for segment in [segment for segment in self._segments if segment.stream_id == stream_id]:
                segment.waiting = max(0, min(segment.waiting, segment.last_sequence - sequence))
                if not segment.waiting:
                    self._remove(segment)

    def _adopt(self, segment: _Segment) -> None:
        with contextlib.suppress(OSError):
            segment.size = segment.path.stat().st_size
        for sequence, _, _ in _records(segment.read()):
            segment.last_sequence = sequence
            segment.waiting += 1
        self._segments.append(segment)

    def _open_segment(self) -> _Segment:
        last = self._segments[-1] if self._segments else None
        if last is None or last.stream_id != self.stream_id or last.size >= SEGMENT_BYTES:
            self._number += 1
            name = f"{self._number:012d}-{self.stream_id}-{self._boot}.spool"
            last = _Segment(self._folder / name, self.stream_id, self._boot)
            self._segments.append(last)
        return last

    def _write(self, path: Path, data: bytes) -> bool:
        # No fsync: it would stall the jobs' own I/O, and only a power cut can lose what the kernel has.
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(data)
        except OSError as error:
            self._problem.set(f"cannot write to {self._folder} ({error.strerror}); samples wait in memory")
            return False
        self._problem.set("")
        return True

    def _trim(self) -> None:
        while len(self._segments) > 1 and sum(segment.size for segment in self._segments) > self._limit_bytes:
            self._drop(self._segments[0])
        while sum(len(segment.unwritten) for segment in self._segments) > MEMORY_BYTES:
            self._drop(next(segment for segment in self._segments if segment.unwritten))

    def _drop(self, segment: _Segment) -> None:
        self._remove(segment)
        if segment.waiting:
            self.dropped += segment.waiting
            self._overflow.set(f"full or damaged; {self.dropped} samples have been dropped")

    def _remove(self, segment: _Segment) -> None:
        self._segments.remove(segment)
        with contextlib.suppress(OSError):
            segment.path.unlink()
