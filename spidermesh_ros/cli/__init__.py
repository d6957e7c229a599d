"""The command-line interface. Commands are thin, and import heavy libraries lazily."""
