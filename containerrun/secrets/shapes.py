"""Recognizing a secret in text: by its name, by its place in a URL, or by the way that its issuer writes it."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

REFERENCE = r"%secret\.([\w.-]+)%"
"""What is stored in place of a secret. No shell, glob, TOML string or URL gives its characters a meaning."""

_PASSWORD = r"(\w+ )*(\w*password|passwd|passphrase|sshpass|secret)"
_SURE = (
    rf"{_PASSWORD}|(\w+ )*(apikey|authtoken|credentials?|webhook( url)?|authorization|connection string)"
    r"|(\w+ )*(api|access|auth|secret|private|license|account|app|client|signing|encryption|subscription|wandb) key"
    r"|(\w+ )*(api|access|auth|secret|bearer|refresh|session|hf|hub|huggingface|github|gitlab|wandb|bot|sas) token"
    r"|(\w+ )*(db|mysql|redis|smtp|proxy|ftp|registry) (pass|pwd?)"
)
_OF_A_MODEL = (
    r"(\w+ )*([bep]os|eot|eod|pad|padding|unk|sep|cls|mask|special|start|end|stop|first|last|next|per|max|min|num|n"
    r"|image|video|audio|class|instance|placeholder|initializer|prefix|suffix|prompt|think|sentinel|blank) token"
    r"|(\w+ )*(sort|cache|text|label|data|input|output|metric|object|s3|primary|partition|group|state|public|run) key"
)
_OF_THE_WORK = (
    r"(\w+ )*(loss|reward|prompt|question|answer|target|trigger|image|feature|column|config|model|dataset|task|split"
    r"|checkpoint|hash|p?rng|random|drop|forward|backward) (key|token|pass)"
)
"""Under such a name, only a long and random value is a secret."""
_TOKENIZER = r"(?i)(word|sentence)piece|unigram|subword|char(acter)?s?|phonemes?|whitespace|tiktoken"
_NO_VALUE = r"(?i)|none|null|nil|true|false|yes|no|on|off|auto|empty|unset|dummy|default|[-*.]+|\[secret\]|<.*>"
_FILE = r"(~|\.\.?)/.*|[\w./-]+\.(json|txt|pem|key|ya?ml|toml|env|py|sh)"
_ISSUED = (
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|sk-(?:proj-|ant-)[\w-]{30,}|sk-[A-Za-z0-9]{32,}|xox[abprs]-[\w-]{20,}|AIza[\w-]{35}|wandb_v1_\w{30,}"
    r"|(?:xai-|r8_)[A-Za-z0-9]{32,}"  # these also occur in experiments' names, such as r8_alpha16_LoRA_TinyStoriesV2
    r"|(?:gsk_|nvapi-|pplx-|dckr_pat_|lsv2_[ps][tk]_|tgp_v1_|rpa_|sk-or-v1-|sk-svcacct-)(?=[\w-]*[A-Za-z0-9]{12})"
    r"(?:[A-Za-z0-9]{32,}|(?=[\w-]*[A-Z][a-z][A-Z])[\w-]{27,})|pypi-AgE[\w-]{50,}|dapi[0-9a-f]{32}"
    r"|eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{20,}|eyJhcGlfYWRkcmVzcy[A-Za-z0-9+/]{50,}=*)"
)
"""The last two are a JSON Web Token and Neptune's."""
_ISSUERS = re.compile(r"hf_|gh|_pat_|glpat-|sk[-_]|xox|AIza|_v1_|xai-|r8_|[vd]api|pplx-|lsv2_|rpa_|pypi-|eyJ")
_IN_URL = {
    "url-password": r"""://[^\s/:@'"]*:(?!\d+[?#,])(?P<value>[^\s/'"]+)@(?!sha\d+:)""",
    "url-user": r"""(?:http|https|git)://(?P<value>[\w.~%-]{16,}|\$\{[^}]*\})(?::[^\s/'"]*)?@(?!sha\d+:)""",
    "webhook": r"(?:hooks\.slack\.com/\w+/|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot|hc-ping\.com/)"
    r"(?P<value>[\w/:-]{16,})",
}
_QUERY = r"""[?&](?P<name>[\w.-]+)=(?P<value>(?:\$\{[^}]*\}|[^\s&#'"\\<>`;)])+)"""
_SIGNATURE = r"(?i)(.*[-_])?(sig|signature|token|jwt|auth)"

_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*\""""
_BARE = r"""(?:\$\{[^}]*\}|\\.|[^\s'"\\;&|<>()`])+"""
_BEFORE_A_WORD = (
    r"(?<![\w.$-])(?P<name>-{0,2}[A-Za-z_][\w.-]*)=(?!=)",
    r"(?<![\w-])(?P<name>--?[A-Za-z][\w.-]*)(?:[ \t]|\\\n)+(?![-#\s]|\\\n)",
    r"(?P<name>wandb) login(?: +--?[\w-]+(?:=\S+)?)* +(?=\w{20})",
)
_IN_PLACE = (
    r"""(?<![\w.-])(?P<name>[\w.-]+)["']?\]?(?:\s*[:=]\s*|\s+or\s+)"""
    r"""(?P<quote>["'])(?P<value>[^\s"'\\]+)(?P=quote)""",
    r"""\$\{(?P<name>\w+):?[-=](?P<value>[^\s}"'$]+)\}""",
    r"""(?i)(?<![\w-])(?P<name>authorization|[\w-]+-(?:key|token)): *"""
    r"""(?:(?:bearer|basic|token) +)?(?P<value>[^\s"'\\]{8,})""",
    r"""\b(?P<name>curl)\b[^\n|;&]*? (?:-u|--user) +["']?[^\s:"']*:(?P<value>[^\s"'\\]+)""",
)


class SecretSpan(NamedTuple):
    start: int
    end: int
    name: str
    is_shell: bool = False
    """Whether a shell would take quotes or backslashes out of it."""


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    spaced = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name[-80:]).lower().strip()
    return re.sub(r"( ?\d| (ro|rw|read|write|prod|dev))+$", "", spaced)


def looks_random(value: str) -> bool:
    runs = re.findall(r"[A-Za-z0-9]{12,}|[0-9a-f-]{32,}", value)
    return any(re.search(r"\d[A-Za-z]|[a-z][A-Z]{2}", run) or len(run) >= 24 for run in runs)


def is_secret(name: str, value: str) -> bool:
    """Whether this value, under this name, is a secret. Where the name leaves doubt, the value decides."""
    words = _words(name)
    if not any(part in words for part in ("key", "token", "pa", "pw", "secret", "cred", "hook", "auth", "string")):
        return False
    if re.fullmatch(r"\$\{[^}]*\}", value):
        return may_be_secret(name)
    if re.fullmatch(_NO_VALUE, value) or re.fullmatch(_FILE, value) or re.fullmatch(_OF_A_MODEL, words):
        return False
    if value.startswith("/") and os.path.exists(value):
        return False
    if re.fullmatch(_OF_THE_WORK, words) and not re.fullmatch(_SURE, words):
        return looks_random(value) and len(value) >= 20
    if re.fullmatch(r"[-+]?(\d?\.\d{1,8}|\d(\.\d+)?e-?\d\d?)", value) or re.fullmatch(_TOKENIZER, value):
        return False
    if re.fullmatch(r"[-+]?[\d.]{1,11}", value):
        return len(value) > 3 and bool(re.fullmatch(_SURE if len(value) > 6 else _PASSWORD, words))
    if re.match(r"(use|no|with|ask|skip) ", words):  # a switch, after which comes some other word
        return looks_random(value) and bool(re.fullmatch(_SURE, words))
    if re.fullmatch(_SURE, words) or (name.isupper() and re.fullmatch(r"(\w+ )*token", words)):
        return True
    if name.isupper() and re.fullmatch(r"(\w+ )+(key|pat|pass)", words):
        return not re.fullmatch(r"[a-z_/]{1,16}", value)  # such as REWARD_KEY=score
    if re.search(r"\b(token|secret|password|(api|access) key) ", words):  # such as TOKEN_FOR_HUB
        return looks_random(value) and bool(re.fullmatch(r"[\w+=-]{20,}", value))
    if words.endswith("token"):
        is_text = re.search(r"^\[|\s", value) or len(value) < 6
        return not is_text and (words == "token" or len(value) >= 16 or bool(re.search(r"\d", value)))
    return bool(re.fullmatch(r"(\w+ )*(key|auth|pat|pass)", words)) and looks_random(value)


def may_be_secret(name: str) -> bool:
    return is_secret(name, "0a" * 16)


@cache
def _in_environment() -> list[str]:
    """Lists the secrets that the user's shell may have put in a command line, as in `--wb $WANDB_API_KEY`."""
    named = (item for item in os.environ.items() if re.fullmatch(rf"{_SURE}|(\w+ )*token", _words(item[0])))
    return [value for name, value in named if len(value) >= 16 and looks_random(value) and is_secret(name, value)]


def by_shape(text: str) -> Iterator[SecretSpan]:
    """Finds the secrets that need no name: those in URLs, well-known issuers' tokens, and the environment's."""
    if "://" in text:
        for name, pattern in _IN_URL.items():
            for match in re.finditer(pattern, text):
                value = match["value"]
                is_a_name = name == "url-user" and not (looks_random(value) or value.startswith("$"))
                if not (is_a_name or re.fullmatch(_NO_VALUE, value)):
                    yield SecretSpan(*match.span("value"), name)
        for match in re.finditer(_QUERY, text):
            is_signed = re.fullmatch(_SIGNATURE, match["name"]) and len(match["value"]) >= 6
            if (is_signed and not re.fullmatch(_OF_A_MODEL, _words(match["name"]))) or is_secret(*match.groups()):
                yield SecretSpan(*match.span("value"), f"url-{match['name']}")
    for value in _in_environment():
        yield from (SecretSpan(*match.span(), "token") for match in re.finditer(re.escape(value), text))
    if _ISSUERS.search(text):
        yield from (SecretSpan(*match.span(), "token") for match in re.finditer(_ISSUED, text))


def _word_at(text: str, start: int, name: str) -> SecretSpan | None:
    """Finds the shell word that starts at a position, without its quotes if it is one plain string."""
    line = text[text.rfind("\n", 0, start) + 1 : start]
    is_open = re.search("['\"]", re.sub(rf"\\.|{_QUOTED}", "", line))
    if is_open and text.startswith(is_open[0], start):
        return None
    pattern = f"{_QUOTED}|{_BARE}" if is_open else f"(?:{_QUOTED}|{_BARE})+"
    if not (match := re.compile(pattern).match(text, start)):
        return None
    word = match[0]
    if not re.fullmatch(r"""["']?\$\{[^}]*\}["']?""", word) and re.search("[$`]", re.sub(r"\\.|'[^']*'", "", word)):
        return None  # the shell works it out
    if re.fullmatch(r"""'[^']*'|"[^"\\]*\"""", word):
        return SecretSpan(start + 1, match.end() - 1, name)
    return SecretSpan(start, match.end(), name, is_shell=not is_open and bool(re.search(r"""['"\\]""", word)))


def _by_name(text: str) -> Iterator[SecretSpan]:
    for pattern in _BEFORE_A_WORD:
        for match in re.finditer(pattern, text):
            name = match["name"] if "login" not in match[0].split() else "wandb-key"
            found = _word_at(text, match.end(), name) if may_be_secret(name) else None
            if found and is_secret(name, text[found.start : found.end]):
                yield found
    for pattern in _IN_PLACE:
        for match in re.finditer(pattern, text):
            name = "curl-password" if match[0].startswith("curl ") else match["name"]
            if is_secret(name, match["value"]):
                yield SecretSpan(*match.span("value"), name)


def in_script(text: str) -> list[SecretSpan]:
    """Finds the secrets in shell text, in order. A shell variable is none, but a `${...}` in its place is returned."""
    named = list(_by_name(text))
    # In a URL, a name's value ends at the next parameter, and not with the word.
    found = [*(one for one in by_shape(text) if one.name.startswith("url-")), *named, *by_shape(text)]
    is_single_quoted = [match.span() for match in re.finditer(r"'[^'\n]*'", text)]

    def is_variable(one: SecretSpan) -> bool:
        is_literal = one.is_shell or any(start < one.start < end for start, end in is_single_quoted)
        return not is_literal and bool(re.search(r"(?<!\\)\$[\w(]", text[one.start : one.end]))

    return _without_overlaps(text, [one for one in found if not is_variable(one)])


def in_value(name: str, text: str) -> list[SecretSpan]:
    """Finds the secrets in a value that no shell reads."""
    if is_secret(name, text):
        return _without_overlaps(text, [SecretSpan(0, len(text), name)])
    start = 0
    while match := re.compile(r"[+-]{0,2}([A-Za-z_][\w.-]*)=").match(text, start):  # as in --set=api_key=X
        if is_secret(match[1], text[(start := match.end()) :]):
            return _without_overlaps(text, [SecretSpan(start, len(text), match[1])])
    return _without_overlaps(text, [*by_shape(text), *(in_script(text) if re.search(r"""[\s"'=]""", text) else ())])


def in_words(words: Sequence[str]) -> list[list[SecretSpan]]:
    """Finds the secrets in each word of a command line."""
    flags = [word if re.fullmatch(r"--?[\w.-]+", word) else "" for word in ("", *words)]
    return [in_value("" if word.startswith("--") else flag, word) for flag, word in zip(flags, words, strict=False)]


def _without_overlaps(text: str, found: list[SecretSpan]) -> list[SecretSpan]:
    """Drops each span that overlaps an earlier one, or text that has already been replaced by a reference."""
    references = [match.span() for match in re.finditer(REFERENCE, text)]
    kept: list[SecretSpan] = []
    for one in found:
        taken = [other[:2] for other in kept] + ([] if text.startswith("${", one.start) else references)
        if all(one.end <= start or end <= one.start for start, end in taken):
            kept.append(one)
    return sorted(kept)
