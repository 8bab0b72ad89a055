"""Arrays in, estimates out. Nothing here knows what an op is."""
