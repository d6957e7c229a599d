"""Import and export of the files of annotation tools."""
