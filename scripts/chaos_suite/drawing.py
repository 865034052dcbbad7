"""Draws what a user brings: a trainer with habits, a short runs.toml, awkward values, a secret, an older model."""

import random
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chaos_suite.cases import PLACES, Case, pick

STEPS, SAVE_EVERY = 12, 3
PROTECTIVE_KEYS = ("checkpoint_glob", "resume_args", "resumes_itself", "grace", "stall_timeout", "promote_if")


@dataclass
class Habits:
    out: str = "relative"
    """relative, run_dir, absolute, or unmounted: an absolute path that only the container has."""
    out_in_source: bool = False
    """The command does not name the folder."""
    saving: str = "series"
    """series, rotating (keeps the last two), folders, in-place, renamed (over the last one), or never."""
    form: str = "safetensors"
    """The suffix. A `ckpt` does not show whether it is whole."""
    resume: str = "flag"
    """flag (takes --resume PATH), ignores (that flag), or itself (looks in its folder)."""
    listens: bool = False
    on_term: str = "dies"
    """dies, tidies (and exits 143), or saves (and exits 0)."""
    slow_saves: bool = False
    talk: str = "steps"
    """steps, chatty or silent."""
    pause: float = 0.02
    """The length of the fifth step."""
    step_seconds: float = 0.02
    last_step: int = STEPS
    crashes_at: int = 0
    hangs_alone: bool = False
    """Whether a rank whose peer has died waits for ever."""
    torch: str = ""
    """plain, optimizer or ddp."""


class Typed(NamedTuple):
    toml: str
    arrives: str


class Secret(NamedTuple):
    way: str
    value: str

    @property
    def given(self) -> str:
        """What the trainer must get."""
        return f"https://me:{self.value}@models.invalid/up" if self.way == "url" else self.value


@dataclass
class Setup:
    habits: Habits
    ranks: int
    keys: dict[str, Any] = field(default_factory=dict)
    """Of runs.toml. None drops a key that the trial would set."""
    params: dict[str, Typed] = field(default_factory=dict)
    """The trainer gets each as --NAME VALUE."""
    words: list[str] = field(default_factory=list)
    """What is typed after `up job`."""
    secret: Secret = Secret("none", "")  # noqa: RUF009
    uses_shell: bool = False
    says_how_to_resume: bool = False
    builds: bool = False
    in_the_way: str | None = None
    """earlier-run or own-model."""
    edits: bool = False
    command: str = ""
    """The trainer's command line, from `set_up` on."""


_IN_THE_FILE = [
    *(Typed(text, text) for text in ("1e-4", "3.10", "0.0", "-1", "2.50")),
    *(Typed(f"'{text}'", text) for text in ("007", "two words", "$HOME", "*", "a;b", 'say "hi"', "é", "1e4")),
    Typed("1e4", "10000"),
    Typed("524_288", "524288"),
    Typed('"it\'s"', "it's"),
]
_ON_THE_LINE = ["007", "1e-4", "3.10", "0.0", "1.10", "two words", "$HOME", "it's", "*", "a=b", "`id`", "0x10"]
_SECRET_WAYS = ("pass_env", "env_file", "env", "set-env", "args", "param", "set-param", "url")
VALIDATION_LOSSES = {"1.0": 3, "0.5": 2, "1.05": 2, "1.5": 3, "-1.0": 0.5, "-0.95": 0.5, "nan": 0.4}
"""Some pairs are within a tenth of each other, and some are not."""


def draw_habits(dice: random.Random, case: Case) -> Habits:
    def chance(share: float) -> bool:
        return dice.random() < share

    is_torch = case.program == "torch"
    out = pick(dice, {"relative": 5, "run_dir": 2, "absolute": 2.5, "unmounted": 3 * (case.place == "docker")})
    return Habits(
        out=out,
        out_in_source=out != "run_dir" and chance(0.4) and (out == "relative" or case.program != "sh"),
        saving=pick(dice, {"series": 3, "rotating": 1, "folders": 1, "in-place": 3, "renamed": 1, "never": 0.5}),
        form="pt" if is_torch else pick(dice, {"safetensors": 2, "ckpt": 1}),
        resume=pick(dice, {"flag": 5, "ignores": 2, "itself": 2}),
        listens=case.program != "sh" and chance(0.3),
        on_term=pick(dice, {"dies": 6, "tidies": 1, "saves": 2}),
        slow_saves=chance(0.2),
        talk=pick(dice, {"steps": 6, "chatty": 2, "silent": 1.5}),
        pause=pick(dice, {0.02: 93, 3: 6.7, 75: 0.3}),
        last_step=pick(dice, {STEPS: 8, STEPS - 1: 0.5, 7: 1.5}),
        hangs_alone=chance(0.5),
        torch=pick(dice, {"plain": 17, "optimizer": 1.5, "ddp": 1.5}) if is_torch else "",
    )


def draw_setup(dice: random.Random, case: Case) -> Setup:
    habits, nodes = draw_habits(dice, case), PLACES[case.place].nodes
    wants_two = habits.torch == "ddp" or (
        habits.torch != "optimizer" and dice.random() < (0.1 if habits.torch else 0.5)
    )
    setup = Setup(habits, ranks=max(nodes, 1 + wants_two))
    if habits.torch == "optimizer":
        habits.last_step = STEPS
    if setup.ranks > 1 or dice.random() < 0.6:
        setup.keys["gpus"] = setup.ranks // nodes
    setup.uses_shell, setup.builds = dice.random() < 0.25, dice.random() < 0.05
    setup.says_how_to_resume = habits.out != "unmounted" and habits.saving != "never" and dice.random() < 0.3
    setup.edits = dice.random() < 0.5
    setup.in_the_way = pick(dice, {None: 5, "earlier-run": 0.4 if habits.torch else 2, "own-model": 2.5})
    if dice.random() < 0.15:
        setup.keys |= {"retries": dice.choice([1, 2]), "retry_delay": "0.2s"}
    for key, value in (("grace", "1s"), ("promote_if", "always")):
        if dice.random() < 0.04:
            setup.keys[key] = value

    val = pick(dice, VALIDATION_LOSSES)
    setup.params = {"val": Typed("'nan'" if val == "nan" else val, val)}
    for name in dice.sample(["lr", "version", "seed", "label"], 2):
        setup.params[name] = dice.choice(_IN_THE_FILE)
        if dice.random() < 0.4:
            setup.params[name] = Typed("'unset'", text := dice.choice(_ON_THE_LINE))
            setup.words += ["--set", f"{name}={text}"]
    if dice.random() < 0.6:
        setup.secret = Secret(dice.choice(_SECRET_WAYS), f"Zq{dice.getrandbits(80):020x}")
    return setup
