"""Parsers, batches and error lines."""
