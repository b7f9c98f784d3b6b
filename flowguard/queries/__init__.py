"""Bytes, arrays and files -> the one canonical tensor that both guard and victim see."""
