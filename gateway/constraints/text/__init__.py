"""From regular expressions, formats and lengths to rules."""
