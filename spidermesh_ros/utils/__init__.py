"""File, concurrency and validation utilities that every layer may import."""
