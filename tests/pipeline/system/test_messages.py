"""The messages on a child's pipe."""

import pytest

from rollq.pipeline.system.messages import BINARY, pack, unpack


def test_bytes_travel_as_they_are_wherever_they_lie():
    ids = bytes(range(256)) * 100
    message = ["add", {"prompts": [[ids, 7], [b"", 8], [b"\0", 9]], "stop": ["é"]}]
    assert unpack(pack(message)) == message
    assert len(pack(message)) < len(ids) + 200


def test_a_users_details_may_have_any_key_and_no_object_is_pickled():
    details = {BINARY: [0, 1]}
    assert unpack(pack(details)) == details
    with pytest.raises(TypeError, match="a set cannot be sent"):
        pack({1})
