"""Camera health, RGB-thermal consistency and image metrics."""
