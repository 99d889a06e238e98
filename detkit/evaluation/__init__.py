"""COCO scores for a model or for a results file."""
