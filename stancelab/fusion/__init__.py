"""Stage 2: encoders, models, their training, and `StanceClassifier`."""
