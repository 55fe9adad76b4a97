"""Passes a WAV on as one run of samples of unknown length.

A recorder that is stopped early, or that writes to a pipe, states too short a length, and FFmpeg drops the rest.
Its `ignore_length` is no remedy: it takes the tags that end many files for samples.
"""

import math
import re
import struct
from collections.abc import Callable, Iterator

from autodeploy.errors import AudioError

Read = Callable[[int], bytes]

_UNKNOWN_SIZE = b"\xff" * 4
_TAGS = (b"ID3", b"id3 ", b"TAG", b"APET", b"LIST")
_LEAST_BYTES = 1024  # fewer, past the stated end, are taken for padding
_PIECE_BYTES = 2**15
_FORMAT_BYTES = 16  # the codec, the channels, the rate and the width


def is_wav(head: bytes) -> bool:
    return head[:4] == b"RIFF" and head[8:12] == b"WAVE"


def unbroken(head: bytes, read: Read) -> Iterator[bytes]:
    """`head` is the 12 bytes that have been read. Files that were joined end to end become one."""
    yield head
    left = int.from_bytes(head[4:8], "little") - 4  # of the file, by its own account
    first_format, pad, begun, in_header = b"", b"", False, True
    while len(head := exactly(read, 8)) == 8:
        name, size = struct.unpack("<4sI", head)
        left -= 8 + size + size % 2
        if name == b"RIFF":
            left, in_header = size - len(exactly(read, 4)), True
        elif not in_header and not (left >= -1 and re.fullmatch(rb"[\w ]{4}", name)):  # this is no chunk
            if not head.startswith(_TAGS) and len(more := exactly(read, _LEAST_BYTES)) == _LEAST_BYTES:
                yield pad + head + more
                yield from pieces(read)
            return
        elif name == b"data":
            yield b"" if begun else name + _UNKNOWN_SIZE
            yield from pieces(read, size)
            begun, in_header, pad = True, False, exactly(read, size % 2)
        elif name == b"fmt " and size < _PIECE_BYTES:
            own = exactly(read, size + size % 2)
            if (first_format := first_format or own)[:_FORMAT_BYTES] != own[:_FORMAT_BYTES]:
                raise AudioError("The file joins WAVs of different formats. Give them one by one.")
            yield b"" if begun else head + own
        else:
            for _ in pieces(read, size + size % 2):  # no other chunk bears on the samples
                pass


def pieces(read: Read, size: float = math.inf) -> Iterator[bytes]:
    while size and (data := read(int(min(size, _PIECE_BYTES)))):
        size -= len(data)
        yield data


def exactly(read: Read, size: int) -> bytes:
    """Fewer only at the end. One read from a pipe gives only what has arrived."""
    return b"".join(pieces(read, size))
