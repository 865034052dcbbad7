"""Two features at once, under a fault. Every pair of those in features.py is a scenario, such as `sweep+keep`."""

from collections import defaultdict
from functools import partial
from itertools import combinations

from chaos_suite import checks, story
from chaos_suite.broken import BREAKS, Break
from chaos_suite.cases import FAULTS, pick, scenario
from chaos_suite.drawing import SAVE_EVERY
from chaos_suite.features import FEATURES
from chaos_suite.group import Feature, Group
from chaos_suite.trial import NAME, Blow, Trial, run_key

checks.CHECKS["cards"] = "No card had more runs than it may, and runs that waited for the same cards kept their order."
_WEIGHT = 7
_MORE_OFTEN = ("sweep+keep", "queue+upgrade", "service+retries")
_NEVER = ("sweep+search",)
BREAKS["gives a queued run any card, busy or not"] = Break(
    "cards",
    "operations/start/queueing.py",
    "pools, gpus.share, group",
    "[], True, group",
    ("queue+upgrade",),
)
BREAKS["does not wait for a service"] = Break(
    "features",
    "driver/service.py",
    "all(journal.serving for journal in self.journals.values())",
    "True",
    ("service+retries",),
)


def _prepare(group: Group, features: list[Feature]) -> None:
    setup = group.trial.setup
    setup.habits.pause, setup.in_the_way = 0.02, setup.in_the_way if setup.in_the_way == "own-model" else None
    # Most runs that share an absolute folder are refused, which leaves nothing to combine.
    if setup.habits.out == "absolute" and group.dice.random() < 0.6:
        setup.habits.out = "relative"
    for feature in features:
        feature.prepare()
    group.fault = pick(group.dice, group.faults)
    if group.fault in FAULTS:
        FAULTS[group.fault].prepare(group.trial)
    if group.at_once:
        gpus = setup.keys.setdefault("gpus", 1)
        setup.keys["gpu_pool"] = list(range(gpus * max(1, group.at_once // group.runs_per_gpu)))
    group.trial.set_up()
    if setup.habits.out == "absolute" and len(group.order) > 1:
        # One may be turned away before it has started.
        group.trial.blows.append(Blow([{"state": "failed", "cause": "would-overwrite"}], attempts=range(99)))


def _start(group: Group, features: list[Feature]) -> None:
    """Start the runs, and wait until those that have their turn are held."""
    trial, ledger = group.trial, group.trial.ledger
    may_be_saving = trial.setup.habits.saving != "never" and group.dice.random() < 0.3
    point = f"save-{2 * SAVE_EVERY}" if may_be_saving else f"step-{group.dice.randint(2, 7)}"
    ledger.hold(point, 1)
    ledger.hold("end", 1)
    for tag in group.tags:
        group.start(*trial.up_words("-d", "--tag", tag, *["--queue"] * bool(group.at_once)))
    for feature in features:
        feature.start()
    if trial.run_dirs():
        for feature in features:
            feature.before_watching()
        trial.up = group.watcher or trial.start("wait", f"{NAME}:*")
        trial.watch_for(group.held)


def _strike(group: Group) -> None:
    trial = group.trial
    if trial.setup.edits:
        trial.edit_source()
    if not (held := group.held()):
        return
    group.victim = trial.member(group.dice.choice(held))
    trial.note(f"{group.fault} strikes {group.victim.tag}")
    group.strike(group.victim, group.own_faults.get(group.fault) or FAULTS[group.fault])
    trial.facts |= {"first", group.fault} if any(blow.tag for blow in trial.blows) else set()


def _await_end(group: Group, features: list[Feature]) -> None:
    trial = group.trial
    trial.ledger.release("save")
    trial.finish_pending()
    trial.ledger.release()
    followed = trial.finish(trial.up).code
    if group.watcher:
        followed = trial.run("wait", f"{NAME}:*").code
    newest = group.statuses()
    codes = {checks.EXIT_CODES.get(status["state"]) for status in newest.values()}
    trial.require("status", followed in (codes - {0} or {0}), f"`wait` exits {followed}, and the runs have {codes}")
    for feature in features:
        feature.ended(newest)
    for status in newest.values():
        checks.status_is_true(trial, status)
    group.unfinished = [tag for tag, status in newest.items() if status["state"] != "succeeded" and tag in group.order]


def _cards_were_not_overfilled(group: Group) -> None:
    lines = group.trial.ledger.lines()
    last = {(line.run, line.attempt): number for number, line in enumerate(lines)}
    on_card: dict[str, set[tuple[str, int]]] = defaultdict(set)
    for number, line in enumerate(lines):
        for card in filter(None, line.fields[2].split(",")) if line.kind == "start" else ():
            on_card[card] = {one for one in on_card[card] if last[one] > number} | {(line.run, line.attempt)}
            is_fair = len(on_card[card]) <= group.runs_per_gpu
            group.trial.require("cards", is_fair, f"{sorted(on_card[card])} were on {card} at once")


def _order_was_kept(group: Group) -> None:
    turns = [*dict.fromkeys(line.tag for line in group.trial.lines(kind="start") if line.tag in group.tags)]
    is_fair = group.at_once != 1 or turns == sorted(turns)
    group.trial.require("cards", is_fair, f"the runs of the queue had their turns as {turns}")


def play(kinds: list[type[Feature]], trial: Trial) -> None:
    group = Group(trial)
    features = [kind(group) for kind in kinds]
    _prepare(group, features)
    for feature in features:
        feature.earlier()
    _start(group, features)
    if trial.run_dirs():
        for feature in features:
            feature.meanwhile()
        _strike(group)
        _await_end(group, features)
        _order_was_kept(group)
        trial.mend()
        for feature in reversed(features):
            feature.go_on()
        for tag in group.unfinished:
            group.resume(tag)
    runs = {*story.by_run(trial.ledger.lines()), *map(run_key, trial.all_run_dirs())}
    for blow in (blow for blow in trial.blows if blow.tag):
        blow.spared = frozenset({run.partition("/")[2] for run in runs} - group.aimed_at[id(blow)])
    for feature in features:
        feature.check()
    _cards_were_not_overfilled(group)
    checks.everything(trial)


_PAIRS = {name: pair for pair in combinations(FEATURES, 2) if (name := "+".join(pair)) not in _NEVER}
_SHARES = {name: 6 if name in _MORE_OFTEN else 0.5 if "search" in pair else 1 for name, pair in _PAIRS.items()}
for _name, _pair in _PAIRS.items():
    _weight = _WEIGHT * _SHARES[_name] / sum(_SHARES.values())
    scenario(_name, _weight, ("host", "docker"), ("python", "sh"))(partial(play, [FEATURES[one] for one in _pair]))
