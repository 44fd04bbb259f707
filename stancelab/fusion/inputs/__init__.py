"""The input pipeline: tokens, pixels and features, from posts to batches on the device."""
