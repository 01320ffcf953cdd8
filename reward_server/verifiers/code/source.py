"""Extracts Python source from text: the program from a response, and the problem's own code from a prompt."""

import ast
import re
import textwrap
import warnings

from reward_server.verifiers.text import after_thinking

_FENCE = re.compile(r"```[ \t]*([\w+#-]*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
_INLINE_FENCE = re.compile(r"```(python3?|py)[ \t]+(?=(?:from|import|def|class) |\w+ ?[=(])", re.IGNORECASE)
_PYTHON = ("python", "python3", "py")
_FIRST_STATEMENT = re.compile(r"^(?:from \S+ import|import|def|class) ", re.MULTILINE)


def parse(source: str) -> ast.Module:
    """Parse Python source without warnings. Raise SyntaxError for any fault, even a null byte or too deep a nesting."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (ValueError, RecursionError) as error:
        raise SyntaxError(str(error)) from error


def program_in(response: str, targets: list[str], prompt_code: str) -> str:
    """Return the Python program in a response's code blocks after its thinking, or that text if it has no blocks.

    `targets` are the names that it must define. The last block that defines each is taken, and these are joined, so a
    usage example is passed over. If none defines any, the last block is taken, and an indented one continues
    `prompt_code`. Imports, helpers and constants that the program uses from other blocks are put before it.
    """
    text = _INLINE_FENCE.sub("```python\n", after_thinking(response))
    fences = _FENCE.findall(text)
    blocks = [code for language, code in fences if language.lower() in _PYTHON]
    blocks = blocks or [code for language, code in reversed(fences) if not language] or [text]

    def blocks_with_line(start: str) -> list[int]:
        return [index for index, code in enumerate(blocks) if re.search(rf"(?m)^[ \t]*{start}", code)]

    places = [
        blocks_with_line(rf"(?:async def|def|class) +{name}\b") or blocks_with_line(f"{name} *=") for name in targets
    ]
    if defining := [blocks[index] for index in sorted({found[-1] for found in places if found})]:
        return _with_dependencies("\n".join(map(textwrap.dedent, defining)), blocks) if fences else defining[-1]
    if targets and prompt_code and blocks[-1].lstrip("\n").startswith((" ", "\t")):
        return f"{prompt_code.rstrip()}\n{blocks[-1]}"  # a base model continues the prompt's function
    return _with_dependencies(textwrap.dedent(blocks[-1]), blocks)


def _with_dependencies(program: str, blocks: list[str]) -> str:
    """Return the program, preceded by the imports, helpers and constants that it uses from the other `blocks`."""
    if len(blocks) == 1 or "__future__" in program:
        return program
    statements = [node for block in blocks for node in _statements(textwrap.dedent(block))]
    definitions = {name: node for node in statements for name in _defined(node)}  # the last of each
    own = _statements(program)
    defined = {name for node in own for name in _defined(node)}
    pending, needed = list(own), set()
    while pending:
        for name in (_free(pending.pop()) & definitions.keys()) - defined:
            defined.add(name)
            needed.add(definitions[name])
            pending.append(definitions[name])
    return "".join(f"{ast.unparse(node)}\n" for node in statements if node in needed) + program


def _statements(block: str) -> list[ast.stmt]:
    """Return a block's top-level statements, or none if it does not parse."""
    try:
        return parse(block).body
    except SyntaxError:
        return []


def _defined(statement: ast.stmt) -> set[str]:
    """Return the names that a statement binds, if it is a definition, an import or an upper-case constant."""
    match statement:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return {name}
        case ast.Import(aliases) | ast.ImportFrom(names=aliases):
            return {alias.asname or alias.name.partition(".")[0] for alias in aliases}
        case ast.Assign([ast.Name(name)]) if name.isupper():
            return {name}
    return set()


def _free(statement: ast.stmt) -> set[str]:
    """Return the names that a statement reads and does not bind."""
    nodes = list(ast.walk(statement))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound.update(node.id for node in names if isinstance(node.ctx, ast.Store))
    bound.update(name for node in nodes if isinstance(node, ast.stmt) for name in _defined(node))
    return {node.id for node in names} - bound


def code_in_prompt(prompt: str) -> str:
    """Return the Python code in a prompt, or "" if none parses.

    Tries the whole prompt, its fenced blocks, and everything from its first statement on.
    """
    first = _FIRST_STATEMENT.search(prompt)
    if not first:
        return ""
    blocks = [code for _, code in _FENCE.findall(prompt) if _FIRST_STATEMENT.search(code)]
    rest = prompt[first.start() :]
    up_to_docstring = rest[: max(rest.rfind('"""'), rest.rfind("'''")) + 3]
    for code in (prompt, "\n".join(blocks), rest, up_to_docstring):
        indent = re.findall(r"(?m)^([ \t]*)def ", code)[-1:] or [""]
        for completed in (code, f"{code.rstrip()}\n{indent[0]}    pass\n"):  # it may end on a bare signature
            try:
                if _FIRST_STATEMENT.search(code) and parse(completed):
                    return completed
            except SyntaxError:
                continue
    return ""
