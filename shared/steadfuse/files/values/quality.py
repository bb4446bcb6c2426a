"""Interpret the cells of a quality column."""

import re

from steadfuse.errors import SteadfuseError
from steadfuse.files.values.number_parsing import parse_number
from steadfuse.quality import BAD_CODES, OPC_DA_GOOD, classify_quality_text, is_good_status_code


def is_quality_column(cells: list[str], is_per_reading: bool) -> bool:
    """Return whether the `cells` of a vaguely named column, such as `status`, are qualities and not plant states."""
    pattern = "good|bad|uncertain|valid|invalid|questionable" + ("|ok|err" if is_per_reading else "")
    match_count = sum(bool(re.match(pattern, cell, re.I)) for cell in cells)
    return 2 * match_count > len(cells) or ("192" in cells and set(cells) <= {"192", "216", *map(str, range(0, 96, 4))})


def classify_quality_labels(
    name: str, labels: list[str], is_validity_column: bool, good_labels: tuple[str, ...]
) -> list[bool]:
    """Return, for each of the `labels` of column `name`, whether its reading is valid. An empty label is valid.

    If `is_validity_column`, 1 is the good code. `good_labels`, from `--good-quality`, overrides every other rule.
    """
    if good_labels:
        good_keys = {
            _parse_quality_code(label) if _parse_quality_code(label) is not None else label.lower()
            for label in good_labels
        }
        return [not label or label.lower() in good_keys or _parse_quality_code(label) in good_keys for label in labels]
    codes = {code for label in labels if (code := _parse_quality_code(label)) is not None}
    if is_validity_column:
        good_codes = {1}
    elif codes & set(OPC_DA_GOOD):
        good_codes = set(OPC_DA_GOOD)
    elif not all(map(is_good_status_code, codes)):
        good_codes = set(filter(is_good_status_code, codes))
    else:
        good_codes = codes - BAD_CODES if len(codes) == 1 else set()
    qualities = {label: classify_quality_text(label) for label in labels}
    is_valid = [not label or bool(qualities[label]) or _parse_quality_code(label) in good_codes for label in labels]
    unknown_labels = [label for label in labels if label and qualities[label] is None and label != name]
    if unknown_labels and not good_codes and not any(qualities.values()):
        raise SteadfuseError(
            f"column {name!r} holds {', '.join(map(repr, sorted(unknown_labels)[:6]))}, "
            "and systems differ on which is good: "
            f"give --good-quality CODE, or --ignore {name!r}"
        )
    return is_valid


def _parse_quality_code(label: str) -> int | None:
    if re.fullmatch(r"0[xX][0-9a-fA-F]+", label):
        return int(label, 16)
    number = parse_number(label) if label[-1:].isdigit() else None
    return int(number) if number is not None and number.is_integer() else None
