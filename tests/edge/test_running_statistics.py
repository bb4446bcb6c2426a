from itertools import accumulate

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from steadfuse_edge.running_statistics import compute_cusum


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=30), st.integers(0, 20))
def test_cusum_is_running_sum_floored_at_zero(steps, start):
    expected = list(accumulate(steps, lambda total, step: max(total + step, 0), initial=start))[1:]
    assert compute_cusum(np.array(steps), np.array(start)).tolist() == expected
