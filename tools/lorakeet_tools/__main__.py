"""Writes every generated file. `make generate` runs this."""

from lorakeet_tools.files import generated_files

for path, text in generated_files().items():
    path.write_text(text)
