"""From the model's detections to results in the pixels of the original images."""
