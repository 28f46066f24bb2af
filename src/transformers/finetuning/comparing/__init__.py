"""Setting finished runs beside each other. `compare` is the way in."""
