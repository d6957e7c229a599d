"""Parsers of annotation tools' files, and the rasterization of their shapes."""
