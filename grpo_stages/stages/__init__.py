"""One file per stage: inputs and settings in, tables out."""
