"""Tasks that describe a post's image."""
