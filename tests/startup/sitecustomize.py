"""Spares each notebook, and each Python that a test starts, from collecting garbage in vain.

Python runs this as it starts, if this folder is on its path. Importing torch makes so many objects
that looking through them takes a second, and another as Python exits.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
