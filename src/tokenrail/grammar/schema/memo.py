"""Results that are cached on the node or the shape that they are about, and go when it goes."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def memoised(function: _Function) -> _Function:
    """Cache in the `memo` of the first argument. A shared cache would keep its source alive."""

    @functools.wraps(function)
    def cached(holder: Any, *arguments: Hashable) -> Any:
        key = (function, arguments)
        if (known := holder.memo.get(key)) is None:
            known = holder.memo[key] = function(holder, *arguments)
        return known

    return cast(_Function, cached)
