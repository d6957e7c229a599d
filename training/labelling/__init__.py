"""Label creation: frame extraction and selection, annotation exchange, and pseudo-labelling."""
