"""Keep the classes that have moved where the pickles of earlier releases look for them."""

import sys
from types import ModuleType

from tokenrail.chat.family import Family
from tokenrail.chat.notations import Notation
from tokenrail.chat.tags import TaggedArguments
from tokenrail.chat.tool_syntax import ToolSyntax

_OLD_MODULES = {
    Family: "tokenrail.tokenizer.family",
    Notation: "tokenrail.types.notations",
    TaggedArguments: "tokenrail.types.tools",
    ToolSyntax: "tokenrail.types.tools",
}

for _class, _name in _OLD_MODULES.items():
    setattr(sys.modules.setdefault(_name, ModuleType(_name)), _class.__name__, _class)
