"""What stands in the place of a Secret's value."""

import re

_LABEL = re.compile(r"<secret [^>]*>")


def label(name: str) -> str:
    return f"<secret {name}>"


def could_be(masked: str, text: str) -> bool:
    return re.fullmatch(".+".join(map(re.escape, _LABEL.split(masked))), text) is not None
