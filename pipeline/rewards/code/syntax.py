"""Reads Python code without running it."""

import ast
import warnings

# What the parser raises for a text that is no Python, or is nested too deeply for it.
NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)


def parse(source: str) -> ast.Module:
    """Returns the tree of a source that compiles, or raises one of NOT_PYTHON."""
    with warnings.catch_warnings(action="ignore"):
        # Only the compiler finds a `return` outside a function.
        compile(source, "code", "exec", dont_inherit=True)
        return ast.parse(source)


def compiles(source: str) -> bool:
    try:
        parse(source)
    except NOT_PYTHON:
        return False
    return True
