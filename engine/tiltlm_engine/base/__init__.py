"""What every layer uses: errors, checks of fields, and reading and writing files."""
