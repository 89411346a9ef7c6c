"""The cut norm, and distances over relabellings."""
