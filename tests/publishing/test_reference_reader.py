"""No shard is published that the safetensors library does not read as planned."""

import pytest
from msgspec.structs import replace

import streamconv
from tests.support.plain import refused
from tests.support.publishing import pipeline, run


@pytest.mark.parametrize(
    ("right", "wrong", "cause"), [(b'"F32"', b'"F16"', "rejects this shard"), (b'"w7"', b'"v7"', "other tensors")]
)
def test_a_shard_with_a_wrong_header_is_refused(right, wrong, cause):
    plan = pipeline()
    first, last = plan.files
    assert right in last.header
    with refused(f"{last.name}.*{cause}", streamconv.DataError):
        run(replace(plan, files=[first, replace(last, header=last.header.replace(right, wrong))]))
