"""Passes a WAV on as one run of samples of unknown length.

A recorder that is stopped early, or that writes to a pipe, states too short a length, and FFmpeg drops the rest.
Its `ignore_length` is no remedy: it takes the tags that end many files for samples.
"""

import math
import os
import re
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO

from autodeploy.errors import AudioError

Read = Callable[[int], bytes]

_UNKNOWN_SIZE = b"\xff" * 4
_TAGS = (b"ID3", b"id3 ", b"TAG", b"APET", b"LIST")
_LEAST_BYTES = 1024  # fewer, past the stated end, are taken for padding
_PIECE_BYTES = 2**15
_FORMAT_BYTES = 16  # the codec, the channels, the rate and the width


def is_wav(head: bytes) -> bool:
    return head[:4] == b"RIFF" and head[8:12] == b"WAVE"


def has_late_format(file: BinaryIO) -> bool:
    """Whether the samples precede their format, so that a reader must seek. `file` is past its first 12 bytes."""
    start, name = file.tell(), b""
    while name not in (b"fmt ", b"data") and len(head := exactly(file.read, 8)) == 8:
        name, size = struct.unpack("<4sI", head)
        file.seek(size + size % 2, os.SEEK_CUR)
    file.seek(start)
    return name == b"data"


def unbroken(head: bytes, read: Read) -> Iterator[bytes]:
    """`head` is the 12 bytes that have been read. Files that were joined end to end become one."""
    yield head
    left = _stated_rest(head[4:8])  # of the file, by its own account
    first_format, size, begun, in_header = b"", 0, False, True
    while len(head := exactly(read, 8)) == 8:
        pad = b""
        if size % 2 and (in_header or not _is_chunk(head, left)):  # some writers leave out the pad after an odd size
            pad, head, left = head[:1], head[1:] + exactly(read, 1), left - 1
            if len(head) < 8:
                return
        if not in_header and not _is_chunk(head, left):
            more = exactly(read, _LEAST_BYTES)
            if len(more) == _LEAST_BYTES and not _is_trailer(head + more, left):
                yield pad + head + more
                yield from pieces(read)
            return
        name, size = struct.unpack("<4sI", head)
        left -= 8 + size
        if name == b"RIFF":
            exactly(read, 4)
            left, size, in_header = _stated_rest(head[4:]), 0, True
        elif name == b"data":
            yield b"" if begun else name + _UNKNOWN_SIZE
            yield from pieces(read, size)
            begun, in_header = True, False
        elif name == b"fmt " and size < _PIECE_BYTES:
            own = exactly(read, size)
            if (first_format := first_format or own)[:_FORMAT_BYTES] != own[:_FORMAT_BYTES]:
                raise AudioError("The file joins WAVs of different formats. Give them one by one.")
            yield b"" if begun else head + own + bytes(size % 2)
        else:
            for _ in pieces(read, size):  # no other chunk bears on the samples
                pass


def _stated_rest(size: bytes) -> int:
    """What follows a file's first 12 bytes. A file of unknown size has no room for a chunk after its samples."""
    return 0 if size == _UNKNOWN_SIZE else int.from_bytes(size, "little") - 4


def _is_chunk(head: bytes, left: int) -> bool:
    """Whether these 8 bytes begin a file, or a chunk whose body fits in `left`, which some writers make 8 short."""
    name, size = struct.unpack("<4sI", head)
    return name == b"RIFF" or (size <= left and re.fullmatch(rb"[!-~][ -~]{3}", name) is not None)


def _is_trailer(data: bytes, left: int) -> bool:
    """Whether a tag or a chunk begins here, perhaps after stray zeros."""
    head = data.lstrip(b"\0")[:8]
    return head.startswith(_TAGS) or (len(head) == 8 and not head.startswith(b"RIFF") and _is_chunk(head, left))


def pieces(read: Read, size: float = math.inf) -> Iterator[bytes]:
    while size and (data := read(int(min(size, _PIECE_BYTES)))):
        size -= len(data)
        yield data


def exactly(read: Read, size: int) -> bytes:
    """Fewer only at the end. One read from a pipe gives only what has arrived."""
    return b"".join(pieces(read, size))
