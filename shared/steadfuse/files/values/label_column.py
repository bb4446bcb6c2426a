"""Columns with few distinct texts: sensor names, locations, units and qualities."""

import numpy as np
import pyarrow as pa

from steadfuse.files.formats.arrow_arrays import GrowableArray, factorize_text
from steadfuse.files.formats.table import MAX_SERIES
from steadfuse.files.formula_escaping import unescape_formula
from steadfuse.recording import Ints


class LabelColumn:
    """Accumulate a label index for each row. Set `has_overflowed` and stop at more than `MAX_SERIES` labels."""

    def __init__(self, is_from_text: bool) -> None:
        self._is_from_text = is_from_text
        self._indices_by_label: dict[str, int] = {}
        self._row_indices = GrowableArray(np.uint16)
        self._final_indices: Ints | None = None
        self.has_overflowed = False

    def add_cells(self, cells: pa.Array) -> None:
        if self.has_overflowed:
            return
        texts, text_indices = factorize_text(cells)
        texts = [unescape_formula(text) for text in texts] if self._is_from_text else texts
        label_indices = [self._indices_by_label.setdefault(text, len(self._indices_by_label)) for text in texts]
        self.has_overflowed = len(self._indices_by_label) > MAX_SERIES + 1
        if not self.has_overflowed:
            self._row_indices.extend(np.array(label_indices, np.uint16).take(text_indices))

    @property
    def labels(self) -> list[str]:
        return list(self._indices_by_label)

    @property
    def label_indexes(self) -> Ints:
        """Each row's index in `labels`. Read it only after the last `add_cells`."""
        if self._final_indices is None:
            self._final_indices = self._row_indices.take_values()
        return self._final_indices
