"""Device selection, model loading, and the optimizations that use private APIs. These modules import torch."""
