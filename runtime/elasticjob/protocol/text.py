"""Text from users' programs, made safe for status, Events and terminals."""

import re

_ESCAPE_SEQUENCE = re.compile(r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
# Control codes other than tab and newline, marks that reorder text, and halves of surrogate pairs.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
CUT = " [...] "
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_ERROR_LINE = re.compile(r'^ +File "(.*)\n(?:(?! +File ") .*\n)*(\S.*)(?:\n(.*))?', re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[\w)'\"`\]][.?!]) +(?=[A-Z])")
_HINT = re.compile(r"\b(please|try|consider|make sure|you (can|may|should|must|need))\b", re.IGNORECASE)


def printable(text: str) -> str:
    return _CONTROL.sub("", _ESCAPE_SEQUENCE.sub("", text))


def shorten(text: str, limit: int) -> str:
    """At most `limit` bytes of UTF-8. It cuts the middle, because the useful part of an error is at one end."""
    data = text.encode(errors="replace")
    if len(data) <= limit:
        return text
    half = (limit - len(CUT)) // 2
    return data[:half].decode(errors="ignore") + CUT + data[-half:].decode(errors="ignore")


def last_lines(text: str, limit: int = 2000) -> str:
    """The printable end of some output: whole lines, in at most `limit` bytes."""
    kept: list[str] = []
    for line in reversed(text.replace("\r\n", "\n").rstrip().split("\n")):
        # A progress bar redraws its line after a carriage return.
        shown = printable(shorten(line.rpartition("\r")[2], limit // 3)).rstrip()
        if sum(len(earlier.encode()) + 1 for earlier in kept) + len(shown.encode()) > limit:
            break
        kept.append(shown)
    return "\n".join(reversed(kept)).strip("\n")


def headline(output: str) -> str:
    """The type and the first sentence of the last traceback's error. Of other output, it is the last line."""
    errors = _ERROR_LINE.findall(_RANK_PREFIX.sub("", output))
    if not errors:
        return shorten(output.strip().rpartition("\n")[2].strip(), 400)
    place, first, second = (line.strip() for line in errors[-1])
    if "/elasticjob/" in place or first.startswith("elasticjob."):  # our errors give the fix in later sentences
        return shorten(first, 600)
    return shorten(_SENTENCE_END.split(f"{first} {second}".strip() if first.endswith(":") else first)[0], 400)


def hint(output: str) -> str:
    """What a library advises in its error, after the headline. Empty if it advises nothing."""
    text = _RANK_PREFIX.sub("", output)
    if not (errors := list(_ERROR_LINE.finditer(text))):
        return ""
    said, lines = headline(output), text[errors[-1].start(2) :].splitlines()
    later = (sentence.strip() for line in lines for sentence in _SENTENCE_END.split(line))
    return shorten(" ".join([each for each in later if _HINT.search(each) and each not in said][:2]), 300)


def name_some(names: list[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
