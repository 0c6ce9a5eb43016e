"""Keep CPython from mapping and unmapping memory at each call in a deep stack.

CPython keeps frames in chunks of 16 KiB, and frees a chunk as soon as it is empty. So a loop whose
calls cross the end of one pays two system calls and a page fault each time. A frame that is too
large for a chunk gets one of the next power of two, whose spare half holds all the calls beneath.
"""

_SLOTS = 1 << 16


def with_room_for_calls(function):
    """Give `function` a frame of half a megabyte, which is never touched."""
    function.__code__ = function.__code__.replace(co_stacksize=_SLOTS)
    return function
