"""No shard is published that the safetensors library does not read as planned."""

import pytest
from msgspec.structs import replace

from streamconv.core.compact import blocks_of
from streamconv.errors import DataError
from tests.support.plain import refusal
from tests.support.publishing import pipeline, run


@pytest.mark.parametrize(
    ("right", "wrong", "named"), [(b'"F32"', b'"F16"', "deserializing"), (b'"w7"', b'"v7"', "tensors")]
)
def test_a_shard_with_a_wrong_header_is_refused(right, wrong, named):
    plan = pipeline()
    first, last = plan.files
    header = b"".join(blocks_of(last.header))
    assert right in header
    with refusal(DataError, last.name, named):
        run(replace(plan, files=[first, replace(last, header=header.replace(right, wrong))]))
