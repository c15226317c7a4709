"""Colour, and picture files in and out. No network is imported here."""
