"""Checks the direction of imports in the Rust code: `python3 -I e2e/harness/imports.py [CHECKOUT]`.

It reads tokens and compiles nothing. It uses the standard library only, so that it runs on any checkout.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# From top to bottom.
ORDER = ["cli", "operator", "standalone", "gateway", "engine", "store", "core", "api"]
FLOORS = {name: floor for floor, name in enumerate(ORDER)}
FLOORS |= {"cancel": len(FLOORS), "allocator": len(FLOORS)}
SIM = "sim"
# The parts of kube that reach an API server. Its derives and plain types are for any floor.
KUBE_CLIENT = re.compile(r"kube::(api::)?(Api|Client|Config|Discovery|client|config|discovery|runtime|\*)(::|$)")
MAX_ALIASES = 16

TOKEN = re.compile(
    r"""(?P<skip> \s+ | //[^\n]* | /\* )
      | (?P<text> [bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | [bc]?"(?:\\.|[^"\\])*" | b?'(?:\\.[^']*|[^'\\])' )
      | (?:r\#)?\w+ | :: | -> | => | .""",
    re.VERBOSE | re.DOTALL,
)
COMMENT_EDGE = re.compile(r"/\*|\*/")
DEFINITIONS = {"const", "enum", "fn", "static", "struct", "trait", "type"}

Name = tuple[str, ...]


@dataclass(frozen=True)
class Mention:
    path: Name
    line: int
    test_only: bool


@dataclass
class Module:
    name: Name
    file: Path
    mentions: list[Mention] = field(default_factory=list)
    aliases: dict[str, Name] = field(default_factory=dict)
    globs: list[Name] = field(default_factory=list)
    defined: set[str] = field(default_factory=set)


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    """Each token with its line. Comments are left out, and a literal is one quote."""
    at, line = 0, 1
    while match := TOKEN.match(text, at):
        end = match.end()
        if match[0] == "/*":
            depth = 1
            while depth and (edge := COMMENT_EDGE.search(text, end)):
                depth, end = depth + (1 if edge[0] == "/*" else -1), edge.end()
        elif not match["skip"]:
            yield '"' if match["text"] else match[0].removeprefix("r#"), line
        at, line = end, line + text.count("\n", at, end)


class _File:
    """Adds the modules of one file to `modules`, and those of the files that it declares."""

    def __init__(self, src: Path, path: Path, modules: dict[Name, Module]) -> None:
        self.src, self.path, self.modules = src, path, modules
        tokens = list(_tokens(path.read_text(encoding="utf-8")))
        # The end is padded, so that looking ahead needs no bounds.
        self.words = [word for word, _ in tokens] + ["}", "}"]
        self.lines = [line for _, line in tokens]

    def read(self, name: Name, test_only: bool, at: int = 0) -> int:
        """Reads a module's body, and returns the place of its closing brace."""
        module = self.modules[name] = Module(name, self.path)
        words, depth, tests_until = self.words, 0, 0
        while at < len(self.lines) and (depth or words[at] != "}"):
            word, following = words[at], words[at + 1]
            in_test = test_only or at < tests_until
            if word == "#" and re.match(r"#\[cfg\((all\()?test[,)]", "".join(words[at : at + 8])):
                tests_until = max(tests_until, self._end_of_item(at))
            elif word == "mod" and words[at + 2] == "{":
                at = self.read((*name, following), in_test, at + 3)
            elif word == "mod" and words[at + 2] == ";":
                stem = self.src.joinpath(*name, following)
                file = stem.with_suffix(".rs") if stem.with_suffix(".rs").exists() else stem / "mod.rs"
                _File(self.src, file, self.modules).read((*name, following), in_test)
            elif word == "use" and following != "<":
                at = self._use(module, (), at + 1, in_test) - 1
            elif word in DEFINITIONS and not depth:
                module.defined.add(following)
            elif following == "::" and word.isidentifier() and words[max(at - 2, 0) : at] != [">", "::"]:
                start = at
                while words[at + 1] == "::" and words[at + 2].isidentifier():
                    at += 2
                module.mentions.append(Mention(tuple(words[start : at + 1 : 2]), self.lines[start], in_test))
            depth += (word == "{") - (word == "}")
            at += 1
        return at

    def _use(self, module: Module, path: Name, at: int, test_only: bool) -> int:
        """Reads one tree of a `use`, and returns the place after it."""
        words, line = self.words, self.lines[at]
        while words[at] not in ("{", "}", ",", ";", "as"):
            if words[at] != "::" and not (words[at] == "self" and path):
                path = (*path, words[at])
            at += 1
        if words[at] == "{":
            while words[at] != "}":
                at = at + 1 if words[at + 1] == "}" else self._use(module, path, at + 1, test_only)
            return at + 1
        module.mentions.append(Mention(path, line, test_only))
        if path[-1] == "*":
            module.globs.append(path[:-1])
        else:
            module.aliases[words[at + 1] if words[at] == "as" else path[-1]] = path
        return at + 2 * (words[at] == "as")

    def _end_of_item(self, at: int) -> int:
        """The place after the item, statement, field or match arm whose attributes begin at `at`."""
        depth, endings = 0, {";", ",", "}"}
        for place in range(at, len(self.lines)):
            word = self.words[place]
            depth += (word in "([{") - (word in ")]}")
            if not depth and word in ("fn", "impl", "struct", "enum", "trait"):
                endings = {";", "}"}
            elif not depth and word in ("let", "const", "static", "type"):
                endings = {";"}
            if depth < 0 or (not depth and word in endings and self.words[place + 1] != "else"):
                return place + 1
        return len(self.lines)


class Crate:
    def __init__(self, checkout: Path) -> None:
        self.checkout = checkout
        self.modules: dict[Name, Module] = {}
        _File(checkout / "src", checkout / "src/lib.rs", self.modules).read((), test_only=False)

    def _absolute(self, module: Module, path: Name) -> Name:
        """The path from `crate`, or from the name of another crate."""
        for _ in range(MAX_ALIASES):
            if path[0] in ("self", "super") or (*module.name, path[0]) in self.modules:
                rest = tuple(word for word in path if word not in ("self", "super"))
                return ("crate", *module.name[: len(module.name) - path.count("super")], *rest)
            alias = module.aliases.get(path[0])
            if not alias or alias[0] == path[0]:
                break
            path = (*alias, *path[1:])
        return path

    def _split(self, path: Name) -> tuple[Module, Name]:
        """The deepest module on a path from `crate`, and what follows it."""
        length = max(length for length in range(len(path)) if path[1 : length + 1] in self.modules)
        return self.modules[path[1 : length + 1]], path[length + 1 :]

    def resolve(self, module: Module, path: Name) -> Name:
        """What a module takes from its ancestors is traced to its origin, so that a re-export hides no import."""
        path = self._absolute(module, path)
        for _ in range(MAX_ALIASES):
            if path[0] != "crate":
                break
            owner, rest = self._split(path)
            if not rest or rest[0] in owner.defined or module.name[: len(owner.name)] != owner.name:
                break
            if rest[0] in owner.aliases:
                path = self._absolute(owner, rest)
                continue
            globs = (self._absolute(owner, glob) for glob in owner.globs)
            origins = (glob for glob in globs if glob[0] == "crate" and rest[0] in self._split(glob)[0].defined)
            return (*origin, *rest) if (origin := next(origins, None)) else path
        return path

    def imports(self) -> Iterator[tuple[Name, Name, Mention, str]]:
        """For each mention of a path: the module that has it, the resolved path, the mention, and its file and line."""
        for module in self.modules.values():
            for mention in module.mentions:
                place = f"{module.file.relative_to(self.checkout)}:{mention.line}"
                yield module.name, self.resolve(module, mention.path), mention, place


def _against_the_floors(crate: Crate) -> Iterator[str]:
    for name in crate.modules:
        if len(name) == 1 and name[0] not in (*FLOORS, SIM):
            yield f"src/lib.rs: {name[0]} has no floor; give it one in FLOORS"
    for name, path, mention, place in crate.imports():
        floor, text = name[0] if name else "cli", "::".join(path)
        other = path[1] if path[0] == "crate" and len(path) > 1 else ""
        if floor not in FLOORS:
            continue
        if other == SIM and not mention.test_only:
            yield f"{place}: product code names {text}"
        elif other in FLOORS and FLOORS[other] < FLOORS[floor]:
            yield f"{place}: {floor} imports {text}, from a floor above it"
        elif FLOORS[floor] > FLOORS["operator"] and KUBE_CLIENT.match(text):
            yield f"{place}: {floor} uses {text}, but only operator and cli may reach the API server"


def _reachable(edges: dict[Name, dict[Name, str]], start: Name) -> set[Name]:
    found: set[Name] = set()
    waiting = [start]
    while waiting:
        new = edges.get(waiting.pop(), {}).keys() - found
        found |= new
        waiting += new
    return found


def _circles(crate: Crate) -> Iterator[str]:
    """Between siblings, each taken with its descendants. Test-only code is left out."""
    edges: dict[Name, dict[Name, str]] = defaultdict(dict)
    for name, path, mention, place in crate.imports():
        if path[0] != "crate" or mention.test_only:
            continue
        fork = next((n for n, (ours, theirs) in enumerate(zip(name, path[1:], strict=False), 1) if ours != theirs), 0)
        ours, theirs = name[:fork], path[1 : fork + 1]
        if fork and theirs in crate.modules and crate.modules[ours].file != crate.modules[theirs].file:
            edges[ours].setdefault(theirs, f"{place}: {ours[-1]} imports {'::'.join(path[fork:])}")
    reach = {name: _reachable(edges, name) for name in edges}
    circles = {tuple(sorted(other for other in reach[name] if name in reach.get(other, ()))) for name in edges}
    for circle in sorted(circles - {()}):
        folder, members = "/".join(("src", *circle[0][:-1])), ", ".join(name[-1] for name in circle)
        steps = [step for name in circle for other, step in sorted(edges[name].items()) if other in circle]
        yield "\n  ".join([f"{folder}: a circle of imports between {members}", *steps])


def faults(checkout: Path) -> list[str]:
    crate = Crate(checkout)
    return list(dict.fromkeys([*_against_the_floors(crate), *_circles(crate)]))


def check(checkout: Path) -> int:
    found = faults(checkout)
    for fault in found:
        print(fault)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(check(Path(sys.argv[1] if len(sys.argv) > 1 else ".")))
