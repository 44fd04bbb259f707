"""`auto`: a fine-tuned text encoder and a linear probe on each view of a post, with their logits stacked."""
