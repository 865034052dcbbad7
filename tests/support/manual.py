"""The manual's pages, and a reader who types their examples as they stand."""

import re
from collections.abc import Callable
from typing import NamedTuple

from support.host import Result
from support.paths import CHECKOUT
from support.project import Project

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
_HEADING_OR_BLOCK = re.compile(r"(?m)^#+ (?P<heading>.*)|^ *```(?P<language>\w*)\n(?P<text>(?s:.*?))^ *```")
_COMMAND = re.compile(r"(?m)^.*<<'END'\n(?s:.*?)^END$|^.+")
_WORK = "time.sleep(0.05)"


class Block(NamedTuple):
    language: str
    text: str


def sections(page: str) -> dict[str, list[Block]]:
    """Returns a page's fenced blocks, by the anchor of the heading above them."""
    found: dict[str, list[Block]] = {}
    for match in _HEADING_OR_BLOCK.finditer((CHECKOUT / page).read_text()):
        if match["heading"]:
            under = found.setdefault(re.sub(r"[^\w -]", "", match["heading"].lower()).replace(" ", "-"), [])
        else:
            under.append(Block(match["language"], match["text"]))
    return found


def blocks(section: str) -> list[Block]:
    """Returns the blocks of `PAGE#ANCHOR`."""
    page, anchor = section.split("#")
    return sections(page)[anchor]


def _shape(text: str) -> str:
    """Blanks out the times and folders, which are not the same twice."""
    return re.sub(r"/\S+/(?=log_)|\d{8}_\d{6}\w*|(?<=after )\d\S*", "*", text)


class Reader:
    """Follows the manual in a project, which at first has the guide's script and its run `fit`."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.before: dict[str, Callable[[], object]] = {}
        """What happens before the next command that starts with these words."""
        self.swap: dict[str, str] = {}
        """Words to replace, such as names that the test bed does not have."""
        self._hold = project.root / "hold"

    def hold(self) -> None:
        """Makes the guide's script take too long to finish, until `release`. Otherwise its steps take no time."""
        self.project.write(self._hold)

    def release(self) -> None:
        self._hold.unlink()

    def catch_up(self) -> None:
        """Writes the files of the guide's first two pages, which the later ones build on."""
        first, second = "docs/guide/1-first-run.md", "docs/guide/2-my-trainer.md"
        earlier = ("tell-it-how-to-resume", "stop-without-losing-a-step", "give-it-gpus", "add-stages")
        for found in (sections(first)["start-with-a-script"], *map(sections(second).get, earlier)):
            for block in found:
                if block.language != "sh":
                    self._save(block)

    def _save(self, block: Block) -> None:
        """Writes the file that a block's first line names, or else adds the block to runs.toml or train.py."""
        named = re.match(r"# (\w+\.\w+)\n", block.text)
        path = self.project.dir / (named[1] if named else {"toml": "runs.toml", "python": "train.py"}[block.language])
        text = block.text.replace(_WORK, f"time.sleep(0.5 * os.path.exists('{self._hold}'))")
        self.project.write(path, ((path.read_text() if path.exists() and not named else "") + text).encode())

    def type(self, command: str) -> Result:
        for start in [start for start in self.before if command.startswith(start)]:
            self.before.pop(start)()
        return self.project.spawn("sh", "-ec", command).wait()

    def follow(self, section: str, *, code: int = 0) -> list[Result]:
        """Saves each file and types each command of a section, and checks the output that it shows.

        A `code` other than 0 is that of its last command.
        """
        results: list[Result] = []
        for language, text in blocks(section):
            for old, new in self.swap.items():
                text = text.replace(old, new)
            if language == "sh":
                *earlier, last = _COMMAND.findall(text)
                results += [*(self.type(command).expect(0) for command in earlier), self.type(last).expect(code)]
            elif language == "text":
                said = _shape(results[-1].stdout + results[-1].stderr)
                assert [line for line in _shape(text).splitlines() if line not in said] == [], said
            else:
                self._save(Block(language, text))
        assert not self.before, "the section no longer has these commands"
        return results
