"""The life of a run: admitting it, driving it, and completing its record."""
