"""Reads the figures that an evaluation prints, whatever their names."""

import re

from containerrun.config.objective import words_of
from containerrun.logs.lines import MOST_METRICS
from containerrun.secrets import hiding

_NAME = r"(?<![\w/.@=-])(?P<name>(?:(?i:val|eval|test|validation) )?[A-Za-z][\w/@-]{0,60})"
_NUMBER = r"(?P<value>-?(?:\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|nan|inf))%?(?![\w/:-]|\.\d)"
_RESULT = re.compile(rf"""{_NAME}(?P<sign>["']? *[:=] *| +){_NUMBER}""")
_PLAIN_LINE = re.compile(r"(?:(?:(?:eval|val|test) )?[A-Za-z][\w/@-]* -?[\d.]+%?(?:[ ,|]+|$))+")
_NO_RESULTS = {"step", "steps", "epoch", "iter", "checkpoint", "ckpt", "line", "rank", "pid", "port", "version", "seed"}
_NO_RESULTS |= {"in", "at", "of", "to", "is", "on", "for", "after", "took", "python", "torch", "cuda"}


def results_in(log: bytes) -> dict[str, float]:
    """Finds the last of each, as in `accuracy 0.91`, `f1=0.8` or a line of JSON. A loss is named `val_loss`."""
    found: dict[str, float] = {}
    for line in log.decode(errors="replace").splitlines():
        for match in _RESULT.finditer(line := line.strip()[:4096]):
            name, words = hiding.clean(match["name"].replace(" ", "_")), words_of(match["name"])
            # In a sentence, a word before a whole number is seldom its name.
            is_named = match["sign"].strip() or not match["value"].isdecimal() or _PLAIN_LINE.fullmatch(line)
            if is_named and words[-1] not in _NO_RESULTS:
                name = "val_loss" if words in (("loss",), ("val", "loss")) else name
                found.pop(name, None)
                found[name] = float(match["value"])
    return dict(list(found.items())[-MOST_METRICS:])
