"""The small pixel models, and fusion of any model with what the camera measured."""
