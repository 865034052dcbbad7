"""Properties of the parts that read what people, and crashes, produce."""

import json
import os
import shlex
import tempfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import files

from containerrun.config.placeholders import Scope, as_text
from containerrun.config.words import split_words
from containerrun.errors import Error
from containerrun.record import event_log
from containerrun.record.history import fold
from containerrun.trainers.token_files import NotAShard, count_tokens

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
characters = st.characters(exclude_categories=["Cs"], exclude_characters="\0")
text = st.text(st.sampled_from("${}'\"\\`#~|&;<>*?% \t\n=-ab1") | characters, max_size=20)


def literal(value):
    return value.replace("${", "$${")


def filled(command, **values):
    scope = Scope({}, values, {"HOME": "/home/me"})
    return [scope.text(word, "command") for word in split_words(command)]


@seeded
@given(text)
def test_escaped_text_is_itself(value):
    assert Scope({"x": literal(value)}, {}, {}).text("${x}", "key") == value


@seeded
@given(text, st.sampled_from(["${x}", "'${x}'", '"${x}"', "${x or x}"]))
def test_a_value_is_one_word_and_is_never_read_again(value, form):
    assert filled(f"before {form} after", x=value) == ["before", value, "after"]


@seeded
@given(st.lists(text, max_size=4))
def test_quoted_words_split_as_in_a_shell(words):
    assert filled(literal(shlex.join(words))) == words


@seeded
@given(text)
def test_any_command_gives_words_or_an_error(command):
    try:
        words = filled(command, a=1)
    except Error as error:
        assert str(error).endswith((".", "?"))
    else:
        assert all(isinstance(word, str) and "\0" not in word for word in words)


@seeded
@given(st.text(st.sampled_from("ab019 .+-*/%()'<=,[]_e"), max_size=12))
def test_any_expression_gives_a_value_or_an_error(source):
    try:
        value = Scope({"a": 2, "b": "3"}, {}, {}).evaluate(source)
    except Error as error:
        assert "${" in str(error)
    else:
        assert "<" not in as_text(value) or "'" in source


@seeded
@given(st.integers(0, 10**12), st.integers(1, 10**6))
def test_arithmetic_is_pythons_even_on_quoted_numbers(a, b):
    assert Scope({"a": a, "b": str(b)}, {}, {}).text("${max(1, a // b) * 2 / 2}", "key") == str(max(1, a // b))


def count(content):
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        return count_tokens(file.fileno(), len(content), "auto")[0]


@seeded
@given(st.integers(0, 500), st.integers(1, 2000))
def test_a_shard_is_counted_whole_and_refused_otherwise(tokens, change):
    shard = files.shard(tokens)
    assert count(shard) == tokens
    for damaged in (shard[:-change], shard + bytes(change)):
        with pytest.raises(NotAShard):
            count(damaged)


@seeded
@given(
    st.sampled_from([b"", files.shard(0)[:4], files.shard(0)[:8], b"\x93NUMPY", b"\x93NUMPY\1\0\x20\0{"]), st.binary()
)
def test_no_header_claims_more_tokens_than_the_file_has(start, rest):
    try:
        assert 0 <= count(start + rest) <= len(start + rest)
    except NotAShard as refusal:
        assert all(refusal.args[:2])


PROCESS = {"host": "h", "boot_id": "b", "pid": 1, "start": "1"}
ENDED = {"event": "ended", "progress": None, "at": None}
EVENTS = [
    {"event": "resumed", "process": PROCESS, "phase": "running"},
    {"event": "attempt", "number": 2, "cause": "retry", "phase": "building"},
    {"event": "stage_started", "stage": "train", "offsets": {"0": 0}, "checkpoint": None, "foreign_checkpoints": []},
    {"event": "stage_ended", "stage": "train", "succeeded": True},
    {"event": "unreachable", "node": 1},
    {"event": "attempt_ended", "state": "failed", "failure": {"kind": "exit", "message": "\u00e9\n"}},
    ENDED | {"state": "succeeded", "failure": None},
    ENDED | {"state": "failed", "failure": {"kind": "from the future", "message": "", "new": 1}},
    {"event": "from the future"},
]
logs = st.lists(st.sampled_from(EVENTS).map(lambda event: event | {"time": "t"}), max_size=10)


def lines(log):
    return b"".join(json.dumps(event).encode() + b"\n" for event in log)


@seeded
@given(logs)
def test_the_outcome_is_the_last_ending_that_was_not_resumed(log):
    deciding = [event for event in log if event["event"] in ("ended", "resumed")]
    outcome = fold(event_log.parse(lines(log))).outcome
    assert (outcome and outcome.state) == (deciding[-1].get("state") if deciding else None)


@seeded
@given(logs, logs, st.data())
def test_a_torn_line_changes_nothing(before, after, data):
    line = lines([data.draw(st.sampled_from(EVENTS)) | {"time": "t"}])
    torn = line[: data.draw(st.integers(0, len(line) - 2))]
    assert fold(event_log.parse(lines(before) + torn)) == fold(event_log.parse(lines(before)))
    assert fold(event_log.parse(lines(before) + torn + b"\n" + lines(after))) == fold(
        event_log.parse(lines(before + after))
    )
