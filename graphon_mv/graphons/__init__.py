"""Step graphons, starts, conversion and sampling."""
