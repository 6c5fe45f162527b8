"""Which items are drawn. A selector knows items only as slots, and nothing of views."""
