"""No shard is published that the safetensors library does not read as planned."""

import pytest
from msgspec.structs import replace

import streamconv
from streamconv.core.compact import blocks_of
from tests.support.plain import refused
from tests.support.publishing import pipeline, run


@pytest.mark.parametrize(
    ("right", "wrong", "cause"), [(b'"F32"', b'"F16"', "rejects this shard"), (b'"w7"', b'"v7"', "other tensors")]
)
def test_a_shard_with_a_wrong_header_is_refused(right, wrong, cause):
    plan = pipeline()
    first, last = plan.files
    header = b"".join(blocks_of(last.header))
    assert right in header
    with refused(f"{last.name}.*{cause}", streamconv.DataError):
        run(replace(plan, files=[first, replace(last, header=header.replace(right, wrong))]))
