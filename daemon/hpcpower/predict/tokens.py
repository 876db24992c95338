"""What a batch script runs, without anything that could be a secret."""

import re
from collections.abc import Iterator
from itertools import islice

MAX_SCRIPT_BYTES = 16_384
MAX_COMMANDS = 64
MAX_TOKENS = 16

# Quoted text, comments and here-documents are data. One that is never closed runs to the end, as in a shell.
_PIECE = re.compile(
    r"""
    (?! [ \t] ) (?:
      (?P<stop> <<(?!<) )
    | (?P<comment> \#[^\n]*+ (?: \n++ \#[^\n]*+ )*+ )
    | (?P<joined> \\\r?\n )
    | (?P<redirect> <<< | \d?[<>]+[&|]? | &>+ )
    | (?P<end> [\n;|&] )
    | (?P<word> (?: [^\s;|&<>'"`\\(]++ | \\[^\r\n] | '[^']*+'? | "(?:[^"\\]|\\.)*+"? | `[^`]*+`? | \([^)]*+\)? )++ )
    )
    """,
    re.VERBOSE | re.DOTALL,
)
_PROGRAM = re.compile(r"(?:[\w$./{}~+-]*/)?([A-Za-z][\w.+-]{0,31})", re.ASCII)
_MODULE = re.compile(r"([A-Za-z][\w+-]{0,31})(?:/[\w./+-]*)?", re.ASCII)
_NESTED = re.compile(r"\$\([^)]*[\"'(]")
_SHELL = re.compile(r"[/ ](?:ba|da|k|z|t?c)?sh\b")
_ASSIGNMENT = re.compile(r"\w+(?:\[[^]]*\])?\+?=")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_STOPS = _words("case =~")  # what follows may be patterns, which would read as commands
_PREFIXES = _words("if then else elif do while until time exec nohup env ! {")
_LAUNCHERS = _words("srun mpirun mpiexec mpiexec.hydra aprun jsrun ibrun")
_COUNT_OPTIONS = _words("-n -np -N -c -G -ppn --np --ntasks --nodes --cpus-per-task --gpus")
_FLAGS = _words("-l -u -v --label --unbuffered --exclusive --exact --overlap --oversubscribe")
_HOUSEKEEPING = _words("cat cd cp date done echo export fi for ls mkdir mv printf pwd rm set source ulimit unset wait")


def script_tokens(script: bytes) -> tuple[str, ...]:
    """The programs and `module:` names of a shell script, in order of first use. Arguments are never kept."""
    text = script[:MAX_SCRIPT_BYTES].decode(errors="replace")
    first_line = text.partition("\n")[0]
    if first_line.startswith("#!") and not _SHELL.search(first_line):
        return tuple(_programs(first_line[2:].replace("/usr/bin/env", "").split()))
    tokens = (token for words in islice(_commands(text), MAX_COMMANDS) for token in _programs(words))
    return tuple(islice(dict.fromkeys(tokens), MAX_TOKENS))


def _commands(text: str) -> Iterator[list[str]]:
    words: list[str] = []
    redirected = False
    for piece in _PIECE.finditer(text):
        kind = piece.lastgroup
        if kind == "word":
            word = piece[kind]
            if word in _STOPS or ("$(" in word and _NESTED.search(word)) or (word == "exit" and not words):
                break
            if not redirected:
                words.append(word)
        elif kind == "end" and words:
            yield words
            words = []
        elif kind == "stop":
            break
        redirected = kind == "redirect"
    yield words


def _programs(words: list[str]) -> Iterator[str]:
    rest = iter(words)
    word = next(rest, "")
    while word in _PREFIXES or ("=" in word and _ASSIGNMENT.match(word)):
        word = next(rest, "")
    if word in ("module", "ml"):
        arguments = list(rest)
        if word == "ml" or arguments[:1] in (["load"], ["add"]):
            names = (_MODULE.fullmatch(each) for each in arguments if each not in ("load", "add", "purge"))
            yield from (f"module:{name[1].lower()}" for name in names if name)
    elif (program := _PROGRAM.fullmatch(word)) and program[1] not in _HOUSEKEEPING:
        yield program[1]
        if program[1] in _LAUNCHERS and (launched := _PROGRAM.fullmatch(_launched(rest))):
            yield launched[1]


def _launched(arguments: Iterator[str]) -> str:
    """Empty after an unknown option, since the next word might be that option's value."""
    for word in arguments:
        if word in _COUNT_OPTIONS:
            next(arguments, None)
        elif not word.startswith("-"):
            return word
        elif not (word in _FLAGS or "=" in word or word[2:].isdigit()):
            break
    return ""
