"""Sphinx settings."""

project = "graphon_mv"
author = copyright = "The graphon_mv developers"

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_typehints = "none"
default_role = "literal"
html_theme_options = {"page_width": "1100px"}
