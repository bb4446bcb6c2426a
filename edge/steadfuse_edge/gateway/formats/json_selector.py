"""Select each source's records from a JSON list in one pass.

One message may list a thousand tags, each with its own source. Filtering the list once for each would take seconds.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jmespath
from jmespath.parser import ParsedResult

ExpressionTree = Any  # a parsed JMESPath expression: a dict of its type, value and children


class _RecordIndex(NamedTuple):
    records: ParsedResult
    key: ParsedResult
    filters: dict[
        Hashable, list[tuple[int, ParsedResult]]
    ]  # by required key value: the expression's index and its filter


class RecordSelector:
    def __init__(self, expressions: Sequence[str | None]) -> None:
        """None in `expressions` selects the whole document."""
        self.unindexed: list[int] = []  # indexes of the expressions not of the form `list[?key == literal && …]`
        self._indexes: dict[str, _RecordIndex] = {}
        for expression_index, expression in enumerate(expressions):
            tree: ExpressionTree = jmespath.compile(expression or "@").parsed
            is_filter = tree["type"] == "filter_projection" and tree["children"][1]["type"] == "identity"
            if not is_filter or not (equality := next(_find_equalities(tree["children"][2]), None)):
                self.unindexed.append(expression_index)
                continue
            (records, identity, condition) = tree["children"]
            (key, literal) = equality
            index = _RecordIndex(_to_parsed_result(records), _to_parsed_result(key), defaultdict(list))
            record_filter = _to_parsed_result(tree | {"children": [identity, identity, condition]})
            self._indexes.setdefault(repr((records, key)), index).filters[literal].append(
                (expression_index, record_filter)
            )

    def select_records(self, document: Any) -> Iterator[tuple[int, list[Any]]]:
        """Yield the index and the records of each expression, except the `unindexed`, that may match `document`."""
        for index in self._indexes.values():
            records = index.records.search(document)
            by_key = defaultdict(list)
            for record in records if isinstance(records, list) else ():
                if isinstance(key := index.key.search(record), Hashable) and key in index.filters:
                    by_key[key].append(record)
            for key, candidates in by_key.items():
                yield from (
                    (expression_index, record_filter.search(candidates))
                    for expression_index, record_filter in index.filters[key]
                )


def _find_equalities(condition: ExpressionTree) -> Iterator[tuple[ExpressionTree, Hashable]]:
    """Yield the equalities that `condition` requires, last first: a tag's name is last, and is the most selective."""
    if condition["type"] == "and_expression":
        for operand in reversed(condition["children"]):
            yield from _find_equalities(operand)
    elif condition["type"] == "comparator" and condition["value"] == "eq":
        key, literal = condition["children"]
        if literal["type"] == "literal" and isinstance(literal["value"], Hashable):
            yield key, literal["value"]


def _to_parsed_result(tree: ExpressionTree) -> ParsedResult:
    return ParsedResult("", tree)
