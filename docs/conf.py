"""Sphinx's settings. The site's root is the repository, so that the README and the notebooks are pages of it."""

import pyro_eavae

project = html_title = "pyro-eavae"
release = pyro_eavae.__version__
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/**/*.md", "notebooks/*.ipynb", "data/README.md"]
exclude_patterns = [".*", "build", "runs"]

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the notebooks are saved with their outputs
default_role = "code"  # what backticks mean in a docstring
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give the types, with their shapes
napoleon_use_rtype = False
napoleon_use_ivar = True

html_theme = "furo"
html_show_copyright = False
