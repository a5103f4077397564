"""Which elements lie where: tables of boxes, the views that carry them, and standard tile mappings."""
