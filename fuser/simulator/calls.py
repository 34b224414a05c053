"""Inlines calls before parsing. Libdevice leaves a few in its fp64 functions, and none of them recurses."""

import itertools
import re

CALL = re.compile(
    r"\{(?P<before>[^{}]*?)call(?:\.uni)?\s*(?:\((?P<result>\w+)\)\s*,)?\s*(?P<name>[\w$]+)\s*,\s*"
    r"\((?P<arguments>[^)]*)\)\s*;(?P<after>[^{}]*)\}"
)
DECLARED = re.compile(r"\.(?:param|local)\s+(?:\.align\s+\d+\s+)?\.\w+\s+([\w$]+)")


def inline_calls(text: str) -> str:
    """Put the callee's body in each call's own braces. Its parameters become local variables of that one site."""
    sites = itertools.count()

    def inline(call: re.Match[str]) -> str:
        definition = re.search(rf"\.func\s*(\([^)]*\))?\s*{re.escape(call['name'])}\s*(\([^)]*\))\s*\{{", text)
        if not definition:
            return call[0]
        body = re.sub(r"\bret\s*;", "bra $returned;", inline_calls_in(_braced(text, definition.end())))
        formals = DECLARED.findall((definition[1] or "") + definition[2])
        actuals = re.findall(r"[\w$]+", f"{call['result'] or ''} {call['arguments']}")
        body = _renamed(body, dict(zip(formals, actuals, strict=True)))
        block, site = f"{{{call['before']} {{{body}}} $returned: {call['after']}}}", next(sites)
        return _renamed(block, {name: f"{name}_{site}" for name in DECLARED.findall(block)}).replace(".param", ".local")

    def inline_calls_in(part: str) -> str:
        return CALL.sub(inline, part)

    return inline_calls_in(text) if re.search(r"\bcall\b", text) else text


def _braced(text: str, start: int) -> str:
    """The text from `start` to the brace that closes the one just before it."""
    depth = 1
    for brace in re.finditer("[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[start : start + brace.start()]
    return text[start:]


def _renamed(text: str, names: dict[str, str]) -> str:
    return re.sub(r"[\w$]+", lambda word: names.get(word[0], word[0]), text)
