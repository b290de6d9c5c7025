"""The Ops and their public functions, one module per family.

Pickles name the Op classes here by import path and hold their props, so a class may never move,
and a new prop needs a default on the class. The classes are otherwise private.
"""
