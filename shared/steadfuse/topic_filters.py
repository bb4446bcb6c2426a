"""Validation and matching of MQTT topic names and topic filters."""

MAX_NAME_LENGTH = 200  # characters


def matches_filter(topic_filter: str, topic: str) -> bool:
    """Return whether `topic_filter` matches `topic`, or every match of `topic` if that is a filter too."""
    levels = topic.split("/")
    if topic.startswith("$") and topic_filter[0] in "+#":
        return False
    for index, level in enumerate(topic_filter.split("/")):
        if level == "#":
            return True
        if index == len(levels) or levels[index] == "#" or level not in ("+", levels[index]):
            return False
    return len(levels) == topic_filter.count("/") + 1


def check_filter(text: str) -> str:
    """Return `text` if a broker accepts it as a topic filter, and raise ValueError otherwise."""
    *inner_levels, last_level = text.split("/")
    if not 1 <= len(text) <= 5 * MAX_NAME_LENGTH:
        raise ValueError(f"a topic has 1 to {5 * MAX_NAME_LENGTH} characters")
    if "#" in inner_levels or any(len(level) > 1 and {"+", "#"} & set(level) for level in (*inner_levels, last_level)):
        raise ValueError("+ stands for a whole level of a topic, and # for all the last ones")
    for level in filter(None, (*inner_levels, last_level)):
        check_name(level)
    return text


def check_name(name: str) -> None:
    """Raise ValueError unless `name`, of an asset or a sensor, can be used in topics."""
    if not 1 <= len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"a name has 1 to {MAX_NAME_LENGTH} characters, unlike {name[:40]!r}")
    # A broker drops the connection of a client that sends any of these in a topic.
    for code_point in map(ord, name):
        if (
            code_point < 0x20
            or 0x7F <= code_point < 0xA0
            or 0xD800 <= code_point < 0xE000
            or 0xFDD0 <= code_point < 0xFDF0
            or ~code_point & 0xFFFE == 0
        ):
            raise ValueError(f"the name {name!r} holds U+{code_point:04X}, which MQTT does not allow in a topic")
