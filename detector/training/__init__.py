"""Fine-tuning and training from scratch. The entry point is `train.train`."""
