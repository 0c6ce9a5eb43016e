"""Run the garbage collector rarely, in the tests and in each Python process that they start.

By default it goes over all of torch and transformers again and again, and once more at exit.
Python imports this module at start-up, because conftest.py puts its folder on PYTHONPATH.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
