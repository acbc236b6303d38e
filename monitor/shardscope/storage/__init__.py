"""Event files: writing charts and tables to them, and reading the tables back. No torch here."""
