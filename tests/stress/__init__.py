"""Drawn problems, judged by a solver that shares nothing with the package."""

import os

os.environ["GRAPHON_MV_COMPILE"] = "1"  # The loops are under test, and their twins are slower.
