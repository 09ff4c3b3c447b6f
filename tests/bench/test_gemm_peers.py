from unittest.mock import Mock

import numpy as np
import pytest

from opforge.bench import gemm_peers


def test_fbgemm_is_not_given_block_scales_that_crash_it():
    ops = Mock()
    for m in (1, 16, 532):
        gemm_peers._groupwise(ops, np.zeros((m, 128)), None, None, None)
    with pytest.raises(ValueError, match="multiple of 4"):
        gemm_peers._groupwise(ops, np.zeros((530, 128)), None, None, None)
    assert ops.f8f8bf16_groupwise.call_count == 3
