"""Being replaced by `train.train`."""

Trainer = None
