"""The request path: decode -> defense -> policy -> answer, and its log."""
