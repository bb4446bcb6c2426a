"""The life network's input windows."""

import numpy as np

from steadfuse_edge.prognosis.cycle_windows import CumulativeLevels


def test_window_interpolates_gap_without_using_future_rows():
    cycles = np.array([0.0, 1, 2, 11, 12, 40])
    edges_cycles = np.array([[10.0, 8, 4, 2, 0]])
    windows = CumulativeLevels(cycles, cycles[:, None]).build_windows(
        cycles[[2, 4]], np.zeros(2), np.ones(2, bool), edges_cycles, np.array(1)
    )
    assert windows.readings[:, 0, :, 0].tolist() == [[0, 0, 0, 1.5], [3, 6, 9, 11.5]]
