"""Parse cells into readings."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from steadfuse.errors import SteadfuseError
from steadfuse.files.formats.arrow_arrays import factorize_text, fill_nulls, is_text, to_bool_array
from steadfuse.files.schema.header_patterns import SWITCH_STATES, UNIT_PATTERN
from steadfuse.files.values.compact_storage import CompactArray
from steadfuse.quality import MISSING_VALUE_PATTERN
from steadfuse.recording import Bools, Floats

_PLAIN_NUMBER_PATTERN = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_FORMATTED_NUMBER_PATTERN = re.compile(
    r"(?P<sign>[+(-]?)(?P<digits>[.,]?\d(?:[\d.,]|[ '’]\d{3})*(?:[eE][+-]?\d+)?)(?P<end>[)-]?) ?(.*)"
)
_THOUSANDS_PATTERNS = {char: re.compile(rf"[1-9]\d{{0,2}}(?:\{char}\d{{3}})+") for char in ".,"}
_OTHER_SEPARATOR = {".": ",", ",": "."}


def _split_formatted_number(cell: str) -> tuple[float, str, str] | None:
    """Return the sign of `cell`, its digits without spaces between thousands, and its unit; or None for other text."""
    match = _FORMATTED_NUMBER_PATTERN.fullmatch(
        unicodedata.normalize("NFKC", cell).replace("−", "-").replace("–", "-").strip()
    )
    if (
        not match
        or (match[4] and not UNIT_PATTERN.fullmatch(match[4]))
        or (match["sign"] == "(") != (match["end"] == ")")
    ):
        return None
    return -1.0 if match["sign"] == "-" or match["end"] else 1.0, re.sub("[ '’]", "", match["digits"]), match[4]


def parse_number(cell: str, decimal_separator: str = ".") -> float | None:
    """Return the reading in `cell`: NaN for a missing-value marker, and None for other text."""
    if number := _split_formatted_number(cell):
        sign, digits, _ = number
        thousands_separator = _OTHER_SEPARATOR[decimal_separator]
        if thousands_separator in digits:
            integer_part, _, fraction = digits.partition(decimal_separator)
            if _THOUSANDS_PATTERNS[thousands_separator].fullmatch(integer_part):
                digits = f"{integer_part.replace(thousands_separator, '')}.{fraction}"
        digits = digits.replace(",", ".")
        return sign * float(digits) if re.fullmatch(_PLAIN_NUMBER_PATTERN, digits) else None
    word = cell.strip().lower()
    return np.nan if MISSING_VALUE_PATTERN.fullmatch(word) else SWITCH_STATES.get(word)


def parse_any_number(cell: str) -> float | None:
    """Parse `cell` as `parse_number` does, with either decimal separator."""
    number = parse_number(cell)
    return parse_number(cell, ",") if number is None else number


def find_cell_units(cells: list[str]) -> list[str]:
    return sorted({number[2] for cell in set(cells) if (number := _split_formatted_number(cell)) and number[2]})


def infer_decimal_separators(samples: dict[int, list[str]], names: list[str], field_separator: str) -> dict[int, str]:
    """Return each column's decimal separator, from its own `samples` or else from those of the other columns."""
    digits = {
        column: [number[1] for cell in set(cells) if (number := _split_formatted_number(cell))]
        for column, cells in samples.items()
    }
    separators_by_column = {column: _infer_unambiguous_separator(numbers) for column, numbers in digits.items()}
    unambiguous = set(separators_by_column.values()) - {None}
    decimal_separators = {}
    for column, numbers in digits.items():
        decimal_separator = separators_by_column[column] or (next(iter(unambiguous)) if len(unambiguous) == 1 else None)
        has_comma = any("," in number for number in numbers)
        is_ambiguous = decimal_separator is None and has_comma and (field_separator != ";" or unambiguous)
        decimal_separators[column] = decimal_separator or ("," if has_comma else ".")
        with_separator = [number for number in numbers if decimal_separators[column] in number]
        # 955 beside 1.046 suggests a thousands separator, whatever the other columns use.
        three_digit_count = sum(number.isdigit() and len(number) == 3 for number in numbers)
        if is_ambiguous or (with_separator and separators_by_column[column] is None and three_digit_count >= 3):
            raise SteadfuseError(
                f"the separator in {min(with_separator)!r} (column {names[column]!r}) "
                "may be for decimals or for thousands: "
                "give --decimal comma or --decimal point"
            )
    return decimal_separators


def _infer_unambiguous_separator(numbers: Iterable[str]) -> str | None:
    """Return the decimal separator that most `numbers` imply. `1,234` implies none, unlike `1,23` or `1.234.567`."""
    votes = {".": 0, ",": 0}
    for number in numbers:
        if separators := re.findall("[.,]", number):
            if not _THOUSANDS_PATTERNS[separators[-1]].fullmatch(number):
                votes[separators[-1]] += 1
            elif len(separators) > 1:
                votes[_OTHER_SEPARATOR[separators[-1]]] += 1
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def parse_cells(cells: pa.Array, decimal_separator: str) -> tuple[Floats, Bools | None, Bools | None]:
    """Return the values of `cells`, a mask of the empty ones and a mask of other text. A mask of None is all false."""
    is_empty = to_bool_array(cells.is_null()) if cells.null_count else None
    if not is_text(cells):
        return fill_nulls(cells.cast(pa.float64(), safe=False), np.float64, np.nan), is_empty, None
    cells = cells.cast(pa.string())
    # Replacing the points makes a thousands separator fail the fast cast.
    normalised = (
        pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".") if decimal_separator == "," else cells
    )
    try:
        normalised[:100].cast(pa.float64())  # A cast is slow to fail on many cells.
        return fill_nulls(normalised.cast(pa.float64()), np.float64, np.nan), is_empty, None
    except pa.ArrowInvalid:
        normalised = pc.ascii_trim_whitespace(normalised)
    is_plain = pc.fill_null(pc.match_substring_regex(normalised, f"^{_PLAIN_NUMBER_PATTERN}$"), False)
    values = np.full(len(cells), np.nan)
    values[to_bool_array(is_plain)] = fill_nulls(normalised.filter(is_plain).cast(pa.float64()), np.float64, np.nan)
    texts, text_indices = factorize_text(cells.filter(pc.invert(is_plain)))
    parsed = [parse_number(text, decimal_separator) for text in texts]
    is_formatted = ~to_bool_array(is_plain)
    is_empty = np.zeros(len(cells), bool)
    is_other_text = np.zeros(len(cells), bool)
    values[is_formatted] = np.array(parsed, np.float64)[text_indices]
    is_empty[is_formatted] = np.array([not text.strip() for text in texts])[text_indices]
    is_other_text[is_formatted] = np.array([number is None for number in parsed])[text_indices]
    return values, is_empty, is_other_text & ~is_empty


class NumberColumn:
    """Accumulate a column's readings. Unless `is_dense`, empty cells are not stored, as wide files may be sparse."""

    def __init__(self, decimal_separator: str, is_dense: bool) -> None:
        self._decimal_separator = decimal_separator
        self._is_dense = is_dense
        self._values = CompactArray()
        self._row_count = 0
        self._empty_masks: list[tuple[int, Bools]] = []
        self._text_masks: list[tuple[int, Bools]] = []
        self.text_example = ""

    def add_cells(self, cells: pa.Array) -> None:
        values, is_empty, is_other_text = parse_cells(cells, self._decimal_separator)
        if is_empty is not None and is_empty.any() and not self._is_dense:
            self._empty_masks.append((self._row_count, is_empty))
            values = values[~is_empty]
        if is_other_text is not None and is_other_text.any():
            self._text_masks.append((self._row_count, is_other_text))
            self.text_example = self.text_example or cells[int(is_other_text.argmax())].as_py()
        self._values.extend(values)
        self._row_count += len(cells)

    def take_values(self) -> tuple[Floats, Bools | None, Bools | None]:
        """Return the result of `parse_cells` for the whole column, and release the storage."""
        values = self._values.to_numpy()
        is_empty = self._concatenate_masks(self._empty_masks)
        self._values = CompactArray()
        if is_empty is not None:
            present = values
            values = np.full(self._row_count, np.nan)
            values[~is_empty] = present
        values[np.isinf(values)] = np.nan
        return values, is_empty, self._concatenate_masks(self._text_masks)

    def _concatenate_masks(self, masks: list[tuple[int, Bools]]) -> Bools | None:
        if not masks:
            return None
        full_mask = np.zeros(self._row_count, bool)
        while masks:
            start, mask = masks.pop()
            full_mask[start : start + len(mask)] = mask
        return full_mask
