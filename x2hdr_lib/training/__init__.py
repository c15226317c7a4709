"""Data, run folders, and the recipes beside the one in train.py."""
