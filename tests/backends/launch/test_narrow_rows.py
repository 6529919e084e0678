"""Matrices with rows of one quantised block, which the engine aborts on when it slices them."""

import pytest

from planner.common.errors import HybridError
from tests.support.placing import assert_agrees, placed, plan_for

SMALL = {"hidden": 256, "ffn": 512, "head_size": 128}


@pytest.mark.parametrize(
    ("shape", "narrow", "instead"),
    [
        ("tiny", {"ffn": 256}, {}),
        ("tiny", {"delta_value_heads": 2, "delta_key_heads": 2}, {}),
        ("tiny", {"head_size": 64}, {"strategy": "tp", "context_parallel": 2}),
        ("tiny-moe", {"ffn": 256}, {"strategy": "overlay", "experts": "spread", "lead_strategy": "tp"}),
    ],
    ids=str,
)
def test_tp_is_refused_only_where_it_would_slice_them(runtime, shaped, reference, shape, narrow, instead):
    file = shaped(shape, **SMALL | narrow)
    with pytest.raises(HybridError, match="rows are a single quantised block"):
        plan_for(runtime, file, strategy="tp", cpu_domains=2, context_parallel=1)
    with placed(runtime, file, cpu_domains=2, **instead) as launch:
        assert_agrees(launch, reference(file))
