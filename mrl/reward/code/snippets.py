"""Works out what test snippets need from a program."""

import ast
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from mrl.errors import UserError
from mrl.reward.code.cases import Snippets
from mrl.reward.code.inside.calls import MAX_CHARACTERS, canonical
from mrl.reward.code.names import DEFINITIONS, HELPERS, resolve, used_in
from mrl.reward.code.vacuous import complete, refuse_empty_checks


@dataclass(frozen=True)
class Suite:
    setup: str
    snippets: tuple[str, ...]
    wanted: frozenset[str]  # names that the program must define
    modules: tuple[tuple[str, str], ...] = ()  # each name, and the `module` or `module:member` that it stands for
    overridden: tuple[str, ...] = ()  # wanted names that are also builtins
    preamble: tuple[str, ...] = ()  # imports that run before the program, in its namespace
    imports: tuple[str, ...] = ()  # all that must be importable
    # Where all tests are `assert f(literals) == literal`: each call, and its expected result in canonical form.
    calls: tuple[tuple[str, str], ...] = ()


@lru_cache(maxsize=1024)
def prepare(tests: Snippets) -> Suite:
    sources = [tests.setup, *map(str.strip, tests.snippets)]
    trees = list(map(_parse, sources))
    calls = list(filter(None, map(_as_call, sources[1:], trees[1:])))
    if len(calls) == len(tests.snippets) and not trees[0].body and not tests.prompt_imports:
        functions = frozenset(function for function, _ in calls)
        return Suite("", tuple(sources[1:]), functions, calls=tuple(call for _, call in calls))
    return _analyse(tests, sources, trees)


def _as_call(source: str, tree: ast.Module) -> tuple[str, tuple[str, str]] | None:
    match tree.body:
        case [ast.Assert(ast.Compare(ast.Call(ast.Name(function)) as call, [ast.Eq()], [expected]))]:
            with suppress(ValueError, TypeError):
                for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
                    ast.literal_eval(argument)
                result = canonical(ast.literal_eval(expected))
                if function not in HELPERS and len(result) < MAX_CHARACTERS:
                    return function, (f"({ast.get_source_segment(source, call)})", result)
    return None


def _analyse(tests: Snippets, sources: list[str], trees: list[ast.Module]) -> Suite:
    nodes = [node for tree in trees for node in ast.walk(tree)]
    used = used_in(nodes)
    snippets = [complete(*pair, used, tests.entry_point) for pair in zip(sources[1:], trees[1:], strict=True)]
    refuse_empty_checks(nodes)
    wanted, modules = resolve(trees[0], nodes, tests.entry_point)
    if not wanted or any(isinstance(node, DEFINITIONS) and node.name == tests.entry_point for node in trees[0].body):
        raise UserError(
            "the tests use nothing of the program's; remove the function under test from `test_setup_code` and the "
            "tests, or name it in an `entry_point` column"
        )
    preamble = _imports(_parse(tests.imports))
    for line in tests.prompt_imports:
        with suppress(UserError):  # prose can begin with "import" too
            preamble += _imports(_parse(line))
    imports = [statement for tree in trees for statement in _imports(tree)]
    imports += [f"import {module}" for module in ("numpy", "pandas") if module in modules.values()]
    return Suite(
        tests.setup,
        tuple(snippets),
        frozenset(wanted),
        tuple(modules.items()),
        tuple(wanted & HELPERS),
        tuple(preamble),
        (*preamble, *imports),
    )


def _imports(tree: ast.Module) -> list[str]:
    statements = [ast.unparse(node) for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    return [statement for statement in statements if "solution" not in statement.replace(",", " ").split()]


def _parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"the test code {source!r:.60} is not valid Python ({error}); fix or remove that row") from None
