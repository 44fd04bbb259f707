"""The built-in engines and their HTTP client."""
