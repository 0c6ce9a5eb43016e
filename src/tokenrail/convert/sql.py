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
    """The SQL grammar, limited to those tables and their columns.

    A query of one table names its columns. A join names each column with its table.
    """
    columns = _checked(tables)
    rules = _RULES.findall(grammar)[0]
    reserved = set(re.findall(r"\w+", _RESERVED.findall(grammar)[0]))

    def any_of(names: Iterable[str]) -> str:
        spellings = []
        for name in names:
            is_bare = re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name) and name.lower() not in reserved
            spellings.append('"' + name.replace('"', '""') + '"')
            if is_bare:
                spellings.append(name)
        return f"({' | '.join(json.dumps(text, ensure_ascii=False) for text in spellings)})"

    def copy(number: int, **bodies: str) -> str:
        text = rules
        for name, body in bodies.items():
            text = re.sub(rf"^{name}:.*", f"{name}: {body}".replace("\\", r"\\"), text, flags=re.M)
        return _RULE_NAME.sub(lambda match: f"{match[1]}_{number}" if match[1] else match[0], text)

    qualified = {
        table: f'{any_of([table])} "." {any_of(its_columns)}'
        for table, its_columns in columns.items()
    }
    copies = [
        copy(
            at,
            table=any_of([table]),
            join='""',
            field=f"{any_of(its_columns)} | {qualified[table]}",
        )
        for at, (table, its_columns) in enumerate(columns.items())
    ]
    joined = copy(len(copies), table=any_of(columns), field=" | ".join(qualified.values()))
    copies.append(re.sub(r"(join_\d+)\*", r"\1+", joined, count=1))
    start = " | ".join(f"start_{at}" for at in range(len(copies)))
    return f"start: {start}\n{''.join(copies)}{grammar.partition(rules)[2]}"


def _checked(tables: Mapping[str, Iterable[str]]) -> dict[str, list[str]]:
    def names(given: object) -> list[str]:
        listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
        if not listed or not all(
            isinstance(name, str) and name.isprintable() and name for name in listed
        ):
            raise ConstraintError(
                f"tables has {given!r:.60}. Give a mapping from each table's name to a list of "
                "its columns' names."
            )
        return listed

    names(tables if isinstance(tables, Mapping) else None)
    return {table: names(columns) for table, columns in tables.items()}
