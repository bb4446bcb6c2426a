"""Generates the text of an initial config from the series that topic discovery found."""

import re
from collections import Counter
from collections.abc import Sequence
from textwrap import indent

import tomli_w

from steadfuse.config.root import Config
from steadfuse.topic_filters import MAX_NAME_LENGTH
from steadfuse_services.clients.topic_discovery import DiscoveredSeries

GENERIC_WORD_PATTERN = re.compile(
    r"|values?|v|state|status|data|fields|payload|params|tele|sensors?|metrics|samples|[DN]DATA", re.I
)
METADATA_NAME_PATTERN = re.compile(
    r"batt\w*|linkquality|rssi|snr|lqi|uptime\w*|heap|(\w*_)?(id|seq|cnt|count(er)?)|f_port|version|scale"
    r"|time(stamp)?|ts|t|last_seen|t0_\w+|sequencenumber|eventno|cid|code|type|spreading_factor|set|cmnd|command",
    re.I,
)


def generate_config(config: Config, all_series: Sequence[DiscoveredSeries]) -> str:
    top_level = {"model": "model", "assets": list(config.assets)}
    broker = config.broker.model_dump(mode="json", exclude_defaults=True)
    sections = [
        "# Keep the sensors of one machine, and name them as in your historical data.\n"
        + tomli_w.dumps(top_level | {"broker": broker})
    ]
    for series, name in zip(all_series, _generate_sensor_names(all_series), strict=True):
        source = series.source.model_copy(update={"sensor": name}).model_dump(exclude_defaults=True)
        text = "[[sources]]\n" + tomli_w.dumps({key: value for key, value in source.items() if key != "tags"})
        if tags := source.get("tags"):
            text += "tags = { " + ", ".join(tomli_w.dumps(tags).split("\n")[:-1]) + " }\n"
        low, high = series.value_range
        range_text = f"{low:.6g}" if low == high else f"{low:.6g} to {high:.6g}"
        reason = get_exclusion_reason(series)
        if reason:
            sections.append(f"# Read {range_text}. Left out: {reason}.\n{indent(text, '# ')}")
        else:
            sections.append(f"# Read {range_text}.\n{text}")
    return "\n".join(sections)


def get_exclusion_reason(series: DiscoveredSeries) -> str | None:
    if METADATA_NAME_PATTERN.fullmatch(_get_distinctive_words(series)[-1]):
        return "the name suggests device metadata"
    return None if series.is_live else "only a retained message was received"


def _get_distinctive_words(series: DiscoveredSeries) -> list[str]:
    words = ["".join(filter(str.isprintable, word)) for word in series.name_parts]
    return [word for word in words if not GENERIC_WORD_PATTERN.fullmatch(word)] or ["value"]


def _generate_sensor_names(all_series: Sequence[DiscoveredSeries]) -> list[str]:
    """Name each series by its last word, prefixed with as few other words as make the name unique."""
    word_lists = [_get_distinctive_words(series) for series in all_series]
    names = []
    for words in word_lists:
        conflicts = [
            other_words for other_words in word_lists if other_words is not words and other_words[-1] == words[-1]
        ]
        name_words = words[-1:]
        for word in reversed(words[:-1]):
            if any(word not in conflict for conflict in conflicts) or name_words[0].isdigit():
                conflicts = [conflict for conflict in conflicts if word in conflict]
                name_words = [word, *name_words]
        names.append(".".join(name_words)[-(MAX_NAME_LENGTH - 10) :])
    name_counts: Counter[str] = Counter()
    for index, name in enumerate(names):
        name_counts[name] += 1
        names[index] = name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"
    return names
