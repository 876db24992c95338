"""A file that is read more than once, perhaps through gzip."""

import csv
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO

from hpcpower.domain.errors import InputError

HEAD_CHARS = 1 << 18
MAX_LINE_CHARS = 1 << 22
# Job histories are streamed, samples are held as arrays, and schedules as objects.
MAX_HISTORY_BYTES = 200 * 10**9
MAX_SAMPLES_BYTES = 10 * 10**9
MAX_SCHEDULE_BYTES = 50 * 10**6
# gzip reaches 1,000 times on one repeated byte. A small file may do as it likes.
MAX_EXPANSION = 500
FREE_EXPANSION_BYTES = 10**6


class InputFile:
    def __init__(self, path: Path, max_bytes: int = MAX_HISTORY_BYTES) -> None:
        self.path = path
        self._max_bytes = max_bytes
        self._raw: IO[bytes] | None = None
        with self._explained():
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is a directory or a pipe. Save the data as a file and name that.")
            self._size = path.stat().st_size
            with path.open("rb") as raw:
                self._magic = raw.read(4)
            self._is_gzip = self._magic.startswith(b"\x1f\x8b")
            self.check_size(self._size)
            if self._is_gzip:
                self._check_expansion()

    def check_size(self, unpacked_bytes: int) -> None:
        if unpacked_bytes > self._max_bytes:
            raise InputError(f"{self.path} holds over {self._max_bytes // 10**6:,} MB. Keep a shorter period in it.")

    def _check_expansion(self) -> None:
        """A pass of its own, since unpacking takes a small part of the time that parsing would."""
        with gzip.open(self.path) as stream:
            while stream.read(1 << 20):
                self.check_size(stream.tell())
                if stream.tell() > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * self._size):
                    raise InputError(
                        f"{self.path} unpacks to over {MAX_EXPANSION} times its size. If that is right, gunzip it."
                    )

    @property
    def is_parquet(self) -> bool:
        return self._magic == b"PAR1"

    @property
    def progress(self) -> float:
        if self._raw is None:
            return 0.0
        return 1.0 if self._raw.closed else min(1.0, self._raw.tell() / max(self._size, 1))

    @contextmanager
    def text(self, errors: str = "strict") -> Iterator[TextIO]:
        outer = self._raw
        with self._explained(), self.path.open("rb") as raw:
            self._raw = raw
            stream = gzip.GzipFile(fileobj=raw) if self._is_gzip else raw
            try:
                with io.TextIOWrapper(stream, encoding="utf-8-sig", errors=errors) as text:
                    yield text
            finally:
                # A look ahead in the middle of a pass must not end that pass's progress.
                if outer is not None and not outer.closed:
                    self._raw = outer

    def lines(self, errors: str = "strict") -> Iterator[str]:
        with self.text(errors) as text:
            while line := text.readline(MAX_LINE_CHARS):
                if len(line) == MAX_LINE_CHARS:
                    raise InputError(f"{self.path} has a line of over {MAX_LINE_CHARS} characters; it is no table.")
                yield line

    def head(self) -> str:
        with self.text("replace") as text:
            return text.read(HEAD_CHARS)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            raise InputError(f"{self.path} is not UTF-8 text. Save it as UTF-8.") from error
        except (EOFError, zlib.error, gzip.BadGzipFile, csv.Error) as error:
            raise InputError(f"{self.path} is damaged or cut short: {error}.") from error
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror or error}.") from error
