"""The messages on a child's pipe: JSON, followed by any binary values in it as they are."""

import json
import struct
from typing import Any

# The length of the JSON, and the number of binary values after it.
HEADER = struct.Struct("<QQ")
# In the JSON, an object with this key stands for a binary value, and gives its start and end.
BINARY = "rollq.binary"


def pack(message: object) -> bytes:
    """Encodes a message of JSON's types and `bytes`."""
    binaries: list[bytes] = []
    end = 0

    def set_aside(value: object) -> dict[str, list[int]]:
        nonlocal end
        if not isinstance(value, bytes):
            raise TypeError(f"a {type(value).__name__} cannot be sent to another process")
        binaries.append(value)
        end += len(value)
        return {BINARY: [end - len(value), end]}

    text = json.dumps(message, default=set_aside).encode()
    return b"".join([HEADER.pack(len(text), len(binaries)), text, *binaries])


def unpack(packed: bytes) -> Any:
    """Decodes what `pack` made."""
    text_length, binaries = HEADER.unpack_from(packed)
    text_end = HEADER.size + text_length

    def put_back(fields: dict[str, Any]) -> object:
        if BINARY not in fields:
            return fields
        start, end = fields[BINARY]
        return packed[text_end + start : text_end + end]

    # What a user's code returns has no binary values, and may have any keys.
    return json.loads(packed[HEADER.size : text_end], object_hook=put_back if binaries else None)
