"""The commands. Only this package prints, and imports typer and rich."""
