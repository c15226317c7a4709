"""Pretrained models: their parts, their files, and where they run."""
