"""The built-in SQL grammar, limited to some tables and their columns."""

import json
import re
from collections.abc import Iterable, Mapping

from tokenrail.errors import ConstraintError

# The built-in grammar's rules end where its first terminal begins.
_RULES = re.compile(r"^start:.*?(?=^[A-Z]+:)", re.DOTALL | re.MULTILINE)
_RULE_NAME = re.compile(r'"(?:[^"\\]|\\.)*"|/(?:[^/\\]|\\.)+/|\b([a-z]+)\b')
_RESERVED = re.compile(r"\(\?!\((.*?)\)", re.DOTALL)


def for_tables(grammar: str, tables: Mapping[str, Iterable[str]]) -> str:
    """A query of one table names its columns. A join names each column with its table."""
    columns = _checked(tables)
    rules = _RULES.findall(grammar)[0]
    reserved = set(re.findall(r"\w+", _RESERVED.findall(grammar)[0]))

    def any_of(names: Iterable[str]) -> str:
        spellings = []
        for name in names:
            is_bare = re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name) and name.lower() not in reserved
            spellings += ['"' + name.replace('"', '""') + '"', *[name] * bool(is_bare)]
        return f"({' | '.join(json.dumps(text, ensure_ascii=False) for text in spellings)})"

    def copy(number: int, **bodies: str) -> str:
        own = rules
        for name, body in bodies.items():
            own = re.sub(rf"^{name}:.*", f"{name}: {body}".replace("\\", r"\\"), own, flags=re.M)
        return _RULE_NAME.sub(lambda match: f"{match[1]}_{number}" if match[1] else match[0], own)

    qualified = {table: f'{any_of([table])} "." {any_of(own)}' for table, own in columns.items()}
    copies = [
        copy(at, table=any_of([table]), join='""', field=f"{any_of(own)} | {qualified[table]}")
        for at, (table, own) in enumerate(columns.items())
    ]
    joined = copy(len(copies), table=any_of(columns), field=" | ".join(qualified.values()))
    copies.append(re.sub(r"(join_\d+)\*", r"\1+", joined, count=1))
    start = " | ".join(f"start_{at}" for at in range(len(copies)))
    return f"start: {start}\n{''.join(copies)}{grammar.partition(rules)[2]}"


def _checked(tables: Mapping[str, Iterable[str]]) -> dict[str, list[str]]:
    def names(given: object) -> list[str]:
        own = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
        if not own or not all(
            isinstance(name, str) and name.isprintable() and name for name in own
        ):
            raise ConstraintError(
                f"tables has {given!r:.60}. Give a mapping from each table's name to a list of "
                "its columns' names."
            )
        return own

    names(tables if isinstance(tables, Mapping) else None)
    return {table: names(own) for table, own in tables.items()}
