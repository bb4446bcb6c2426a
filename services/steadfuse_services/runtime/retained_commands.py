"""Refuses retained commands, which the broker would deliver again on every subscription."""


def refuse_retained(is_retained: bool, noun: str = "command") -> None:
    """Raise ValueError if `is_retained`. `noun` names the kind of message in the error."""
    if is_retained:
        raise ValueError(f"a retained {noun} would be repeated at every start")
