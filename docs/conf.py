"""Sphinx's settings for `make docs`.

The source folder is the repository's root, so that the same links work there and on the site.
"""

import logging
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

project = "pytensor_ops"
release = runpy.run_path(str(ROOT / "pytensor_ops/_version.py"))["__version__"]
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs", "docs/*"]
html_theme = "furo"
logging.getLogger("pytensor").setLevel(logging.WARNING)  # The theme turns on all INFO messages.
html_show_copyright = False
smartquotes = False  # It would curl the quotes of an option's value.
myst_heading_anchors = 4

# Many docstrings are filled in at import, so the package is imported, without its native library.
autodoc_mock_imports = ["pytensor_ops._native.library"]
autodoc_typehints = "none"
default_role = "py:obj"  # `name` links to that function if there is one.

numpydoc_show_class_members = False
# An unknown section, no docstring, an argument without an entry, and an entry without an argument.
numpydoc_validation_checks = {"GL06", "GL08", "PR01", "PR02"}
# Its arguments are the props of each subclass.
numpydoc_validation_exclude = {r"\.KernelOp$"}
