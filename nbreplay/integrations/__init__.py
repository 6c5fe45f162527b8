"""Bridges to other libraries. Each module needs its own extra, so none is imported here."""
