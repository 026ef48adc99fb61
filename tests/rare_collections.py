"""Importing this makes garbage collections rare.

With torch and transformers loaded, a full one visits millions of objects, and in a forked rank it
also copies every page that holds one.
"""

import gc

gc.set_threshold(100_000, 20, 20)
