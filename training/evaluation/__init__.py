"""Model evaluation: the scoring loop, segmentation and box metrics, and HTML reports."""
