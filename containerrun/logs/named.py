"""Reads a metric from log lines by its name, which is how an `objective` needs no progress_regex."""

import re

from containerrun.config.objective import VALIDATION, words_of

_SPLITS = "|".join([*sorted(VALIDATION), "train", "training", "test"])
# Such a figure recalls an earlier value, or is a setting.
_NOT_MEASURED = re.compile(
    r"\b(?:best|highest|lowest|max|min|previous|prev|target|baseline|std)\W+(?:[a-z]+\W+)?$"
    r"|\b(?:namespace|config|args|arguments)\b",
    re.IGNORECASE,
)
_VALUE = (
    r"""["']?(?:[ \t]*[:=|][ \t]*|[ \t]+)["']?(?:(?:tensor|array|np\.float\d+)\()?"""
    r"(?P<value>[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:e[-+]?\d+)?|\.\d+|nan|inf))"
    r"(?:/(?P<of>\d+))?(?!\w|[.:]\d|%\|)"
)
_ANY = re.compile(rf"(?<![\w/.-])(?P<name>[a-z][\w/@.]{{0,60}}){_VALUE}", re.IGNORECASE)
_COUNTER = re.compile(
    r"""\b(?:global_step|step|iter(?:ation)?|update|episode|epoch)["']?[ :=\[]{1,8}(\d{1,15})(?: ?/ ?(\d{1,15}))?"""
    r"(?!\.?\d)",
    re.IGNORECASE,
)
_LARGER_COUNTERS = ("episode", "epoch")


class NamedMetric:
    """Finds `accuracy 0.9`, `'eval_accuracy': 0.9` and the like. That of each split keeps a name of its own."""

    def __init__(self, name: str) -> None:
        self.name, words = name, words_of(name)
        self._has_split = len(words) > 1 and words[0] in ("val", "train", "test")
        self._stem = words[self._has_split :]
        self._clue = max(self._stem, key=len)
        stem = r"[\W_]{0,2}".join(f"(?:{_SPLITS})" if word == "val" else re.escape(word) for word in self._stem)
        pattern = rf"(?<![\w/.-])(?:(?P<split>{_SPLITS})[ _/.-])?{stem}(?: ?\(%\)|\))?{_VALUE}"
        self._pattern = re.compile(pattern, re.IGNORECASE)

    def may_match(self, text: str) -> bool:
        return self._clue in text.lower()

    def _spelling(self, split: str) -> str:
        name = "_".join(filter(None, [split.lower(), *self._stem]))
        return self.name if words_of(name) == words_of(self.name) else name

    def read(self, line: str) -> dict[str, float]:
        found, end = dict[str, float](), 0
        # As in `Test set: Average loss: 0.03, Accuracy: 9912/10000`.
        heading = re.match(rf"\W*({_SPLITS})(?: set| results)?\W*[:|]", line, re.IGNORECASE)
        for match in self._pattern.finditer(line):
            before, end = line[end : match.start()], match.end()
            if not _NOT_MEASURED.search(before):
                value = float(match["value"].replace(",", "")) / (float(match["of"] or 1) or 1)
                found.setdefault(self._spelling(match["split"] or (heading[1] if heading else "")), value)
        return found


def counter_in(line: str) -> tuple[int | None, int | None]:
    """Finds the step and total of a line that has no loss, such as `episode 10/500 reward 3.5`."""
    found = min(_COUNTER.finditer(line), key=lambda match: match[0].lower().startswith(_LARGER_COUNTERS), default=None)
    return (int(found[1]), int(found[2]) if found[2] else None) if found else (None, None)


def labels_in(text: str) -> list[str]:
    """Lists the words that stand before a figure with a fraction, as candidates for a name that was not found."""
    return list(dict.fromkeys(match["name"] for match in _ANY.finditer(text) if "." in match["value"]))
